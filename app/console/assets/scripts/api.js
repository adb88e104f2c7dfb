// The service's HTTP client. The token is held in this module, and is sent only in a header.

const DEFAULT_TIMEOUT_SECONDS = 30;

let token = "";

/** The service rejected the token. The message is empty if none was sent. */
export class AuthenticationError extends Error {}

export function setToken(input) {
  token = input.trim().replace(/^bearer\s+/i, "");
}

/**
 * Returns `{ data, etag }`, or null if the response is 304 for `etag`. Throws an error whose
 * message can be shown to the operator.
 */
export async function sendRequest(path, options = {}) {
  const { method = "GET", body, etag, timeoutSeconds = DEFAULT_TIMEOUT_SECONDS } = options;
  if (/[^ -~]/.test(token))
    throw new AuthenticationError("A token contains only printable ASCII characters.");
  const headers = {};
  // Without a token no header is sent, so that a proxy in front of the service can add its own.
  if (token) headers.Authorization = `Bearer ${token}`;
  if (etag) headers["If-None-Match"] = etag;
  if (body) headers["Content-Type"] = "application/json";

  const operation = `${method} /${path}`;
  const signal = AbortSignal.timeout(timeoutSeconds * 1000);
  let response;
  try {
    response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
    if (response.status === 304) return null;
    if (response.ok) return { data: await response.json(), etag: response.headers.get("ETag") };
  } catch (cause) {
    const failure = signal.aborted
      ? `timed out after ${timeoutSeconds} s`
      : "failed: the service is unreachable";
    throw new Error(`${operation} ${failure}.`, { cause });
  }

  const { detail } = await response.json().catch(() => ({}));
  const message =
    typeof detail === "string" ? detail : `${operation} returned HTTP ${response.status}.`;
  if (response.status === 401) throw new AuthenticationError(token ? message : "");
  throw new Error(message);
}

export async function fetchJson(path, options) {
  const { data } = await sendRequest(path, options);
  return data;
}
