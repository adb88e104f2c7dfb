// The entry point of the live console: sign-in, polling, and whether the page is up to date.

import { AuthenticationError, fetchJson, sendRequest, setToken } from "api";
import { getElement, updateText } from "dom";
import { FindingsPanel } from "findings";
import { computeElapsedSeconds, formatTime, formatTimeOfDay } from "format";
import { JournalPanel } from "journal";
import { GearMap } from "map";
import { addNauticalChartControl } from "nautical";
import { ResourcePoller } from "poller";
import { StatusPanel, countConditions } from "status";
import { renderSummary } from "summary";

const AUDIT_TIMEOUT_SECONDS = 900;
const RENDER_INTERVAL_MS = 1000;
const COASTLINE_RETRY_MS = 30_000;

const map = new GearMap();
const journalPanel = new JournalPanel(map);
const findingsPanel = new FindingsPanel(map, (setId) => openTab("journal", setId));
const statusPanel = new StatusPanel();

const statusPoller = new ResourcePoller("v1/status", {
  maxAgeSeconds: 12,
  timeoutSeconds: 15,
  onChange: (status) => {
    setSignedIn(true);
    statusPanel.setStatus(status);
  },
  onSettled: handlePollResult,
});
// The server takes seconds to build the feed of a large fleet.
const feedPoller = new ResourcePoller("v1/findings", {
  maxAgeSeconds: 45,
  timeoutSeconds: 90,
  onChange: showFeed,
  onSettled: handlePollResult,
});
const pollers = [statusPoller, feedPoller];

function openTab(tabName, setId) {
  for (const name of ["findings", "journal"]) {
    getElement(name).hidden = name !== tabName;
    getElement(`${name}-tab`).setAttribute("aria-pressed", String(name === tabName));
  }
  getElement(`${tabName}-tab`).focus();
  if (tabName === "journal") {
    journalPanel.open(setId);
  } else {
    journalPanel.close();
    findingsPanel.showOnMap();
  }
}

function setSignedIn(isSignedIn) {
  document.body.classList.toggle("signed-in", isSignedIn);
  getElement("controls").hidden = !isSignedIn;
  getElement("tabs").hidden = !isSignedIn;
  getElement("sign-in").hidden = isSignedIn;
}

function promptForToken(errorMessage) {
  for (const poller of pollers) poller.stop();
  setSignedIn(false);
  getElement("sign-in-error").textContent = errorMessage;
  getElement("refresh-error").textContent = "";
  getElement("audit-error").textContent = "";
  getElement("token").focus();
}

function showFeed(feed) {
  setSignedIn(true);
  getElement("audit-error").textContent = "";
  renderPageState(); // Before the map is fitted, since the summary's height changes the map's.
  findingsPanel.setFeed(feed);
  map.showSiteAreas(feed.areas);
}

function handlePollResult(error) {
  if (error instanceof AuthenticationError) {
    promptForToken(error.message);
    return;
  }
  if (error)
    getElement("sign-in").hidden = true; // The token is not the cause.
  else setSignedIn(true);
  renderPageState();
}

/** Lists what the feed has not compared recently, by the server's clock. */
function listStaleComparisons(feed, status) {
  const reasons = [];
  for (const connection of status.connections) {
    const summary = feed.connections.find(({ id }) => id === connection.id);
    if (!summary) {
      reasons.push(`${connection.name} has no findings on this page yet.`);
      continue;
    }
    const staleComparisons = summary.comparisons.filter(({ read_at: readAt }) => {
      const ageSeconds = computeElapsedSeconds(readAt, status.at);
      return Math.abs(ageSeconds) > connection.stale_after_seconds;
    });
    if (staleComparisons.length > 0) {
      const targetNames = staleComparisons.map((comparison) => comparison.target_name);
      reasons.push(
        `${connection.name} has not been compared recently with ${targetNames.join(", ")}.`,
      );
    }
  }
  return reasons;
}

/** Renders what depends on the age of the data: the error banner and the summary. */
function renderPageState() {
  if (!getElement("sign-in").hidden) return;
  const stalePoller = pollers.find((poller) => poller.getStaleReason());
  let bannerText = "";
  if (stalePoller) {
    const since = stalePoller.updatedAt ? ` since ${formatTime(stalePoller.updatedAt)}` : "";
    bannerText = `This page has not been updated${since}. ${stalePoller.getStaleReason()}`;
  }
  const hasRecovered = !stalePoller && document.body.classList.contains("out-of-date");
  if (hasRecovered) getElement("audit-error").textContent = "";
  document.body.classList.toggle("out-of-date", Boolean(stalePoller));
  updateText(getElement("refresh-error"), bannerText);

  const feed = feedPoller.data;
  const status = statusPoller.data;
  if (!feed) return;
  if (!status) {
    renderSummary(feed, { headlineOverride: "Status unknown" });
    return;
  }
  renderSummary(feed, {
    staleReasons: listStaleComparisons(feed, status),
    conditionCount: countConditions(status),
    headlineOverride: stalePoller && "Out of date",
  });
  if (feedPoller.updatedAt) {
    const updatedAt = Math.min(feedPoller.updatedAt, statusPoller.updatedAt);
    updateText(getElement("updated-at"), `Updated ${formatTimeOfDay(updatedAt)}`);
  }
}

async function runAudit() {
  const button = getElement("run-audit");
  const label = button.textContent;
  button.disabled = true;
  button.textContent = "Auditing…";
  getElement("audit-error").textContent = "";
  try {
    const options = { method: "POST", timeoutSeconds: AUDIT_TIMEOUT_SECONDS };
    feedPoller.setResponse(await sendRequest("v1/findings/audit", options));
  } catch (error) {
    if (error instanceof AuthenticationError) promptForToken(error.message);
    else getElement("audit-error").textContent = `The audit failed. ${error.message}`;
  }
  button.disabled = false;
  button.textContent = label;
}

/** The coarse coastline is shown until this succeeds. */
async function loadDetailedCoastline() {
  try {
    map.addCoastline(await fetchJson("console/coast"));
  } catch (error) {
    console.warn(error);
    setTimeout(loadDetailedCoastline, COASTLINE_RETRY_MS);
  }
}

function startPolling() {
  for (const poller of pollers) poller.start();
}

getElement("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  setToken(getElement("token").value);
  getElement("token").value = "";
  startPolling();
});
getElement("findings-tab").addEventListener("click", () => openTab("findings"));
getElement("journal-tab").addEventListener("click", () => openTab("journal"));
getElement("run-audit").addEventListener("click", runAudit);

// A browser throttles the timers of a hidden tab, so its data is old when it is shown again.
document.addEventListener("visibilitychange", () => {
  if (document.hidden || !getElement("sign-in").hidden) return;
  renderPageState();
  for (const poller of pollers) poller.poll();
});
setInterval(renderPageState, RENDER_INTERVAL_MS);

addNauticalChartControl(map.leaflet);
map.addCoastline(JSON.parse(getElement("coastline").textContent));
startPolling();
loadDetailedCoastline();
