// Periodic retrieval of one resource, with a record of whether the last response is still current.

import { AuthenticationError, sendRequest } from "api";
import { formatDuration } from "format";

const POLL_INTERVAL_MS = 5000;

export class ResourcePoller {
  /** The latest response body, or null before the first. */
  data = null;
  /** The time of the latest successful response, in epoch milliseconds. */
  updatedAt = null;

  #path;
  #options;
  #etag = null;
  #error = null;
  #startedAt = 0;
  #timer;
  #latestRequestId = 0;

  /**
   * `onChange(data)` is called for each new body, and `onSettled(error)` after every request. The
   * data is out of date `maxAgeSeconds` after a response, even while a request is still pending.
   */
  constructor(path, { maxAgeSeconds, timeoutSeconds, onChange, onSettled }) {
    this.#path = path;
    this.#options = { maxAgeSeconds, timeoutSeconds, onChange, onSettled };
  }

  start() {
    this.#error = null;
    this.#startedAt = Date.now();
    this.poll();
  }

  stop() {
    clearTimeout(this.#timer);
    this.#latestRequestId++;
  }

  /** Requests the resource now. The response to an earlier, pending request is discarded. */
  async poll() {
    this.stop();
    const requestId = this.#latestRequestId;
    const { timeoutSeconds, onSettled } = this.#options;
    try {
      const response = await sendRequest(this.#path, { etag: this.#etag, timeoutSeconds });
      if (requestId !== this.#latestRequestId) return;
      if (response) this.setResponse(response);
      this.updatedAt = Date.now();
      this.#error = null;
    } catch (error) {
      if (requestId !== this.#latestRequestId) return;
      this.#error = error;
    }
    if (!(this.#error instanceof AuthenticationError)) {
      this.#timer = setTimeout(() => this.poll(), POLL_INTERVAL_MS);
    }
    onSettled(this.#error);
  }

  setResponse({ data, etag }) {
    this.data = data;
    this.#options.onChange(data);
    this.#etag = etag;
  }

  /** Returns why `data` may be out of date, or null if it is current. */
  getStaleReason() {
    if (this.#error) return this.#error.message;
    const ageSeconds = (Date.now() - Math.max(this.updatedAt, this.#startedAt)) / 1000;
    const { maxAgeSeconds } = this.#options;
    if (ageSeconds <= maxAgeSeconds) return null;
    return `GET /${this.#path} has had no response for over ${formatDuration(maxAgeSeconds)}.`;
  }
}
