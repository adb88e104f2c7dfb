// The journal panel: a set's writes, or what the charts showed at a position and time.

import { fetchJson } from "api";
import { createSwatch, getColor } from "colors";
import { createPositionTable, createPropertyList, createSetIdProperty } from "details";
import { createElement, getElement, replaceChildren } from "dom";
import { METRES_PER_NAUTICAL_MILE, formatDegreesMinutes, formatTime } from "format";
import { unwrapLine } from "geometry";
import { RowList } from "list";

// Longer than the server's own wait for a site, after which it responds with a warning.
const QUERY_TIMEOUT_SECONDS = 90;
const TRUNCATION_WARNING = "Not every result is listed. Narrow the query to see the others.";
const TITLES_BY_CHANGE_TYPE = {
  deploy: "Deployed",
  move: "Moved",
  haul: "Hauled",
  close: "Device closed",
};

/** `record` is a journal entry or a charted set. Versions without positions are omitted. */
function createRow(record, allVersions, fields) {
  const versions = allVersions.filter(([, positions]) => positions.length > 0);
  const distance = record.distance_nm !== null && `${record.distance_nm} NM away`;
  return {
    ...fields,
    name: record.set_id,
    serials: record.serials,
    summary: [...fields.summaryParts, distance].filter(Boolean).join(" · "),
    versions,
    line: unwrapLine(versions[0]?.[1] ?? []),
    isFinding: false,
  };
}

function createChartedRow(chartedSet) {
  return createRow(chartedSet, [["Charted", chartedSet.positions]], {
    kind: "in_water",
    title: "On the chart",
    isRepeatable: false, // A set that moved has a marker at each position.
    targetText: chartedSet.destinations.join(", "),
    summaryParts: [chartedSet.caveat],
    properties: [
      ["Manufacturer", chartedSet.maker],
      ["Charted since", chartedSet.since && formatTime(chartedSet.since)],
      ["Next changed", chartedSet.until && formatTime(chartedSet.until)],
    ],
  });
}

function getEntryTitle(entry) {
  if (entry.refusal) return `Rejected: ${entry.step}`;
  if (entry.confirmed === false) return `Unconfirmed: ${entry.step}`;
  return TITLES_BY_CHANGE_TYPE[entry.step] ?? entry.step;
}

function createEntryRow(entry, isSetCharted) {
  const versions = [
    ["After", entry.after],
    ["Before", entry.before],
  ];
  return createRow(entry, versions, {
    kind: "journal",
    title: getEntryTitle(entry),
    isRepeatable: !isSetCharted,
    isMarkedByEarlierRow: isSetCharted,
    targetText: entry.destination,
    summaryParts: [formatTime(entry.at), entry.refusal ?? entry.reason],
    properties: [
      ["Manufacturer", entry.manufacturer],
      ["At sea", entry.event_at && formatTime(entry.event_at)],
      ["Connection", entry.connection],
      ["Triggered by", entry.trigger],
      ["Note", entry.note],
    ],
  });
}

/** Lists the charted sets, then the entries from newest to oldest. */
function buildRows(history) {
  const chartedRows = (history.charted ?? []).map(createChartedRow);
  const chartedIds = new Set(chartedRows.map((row) => row.name));
  const entryRows = history.entries
    .toReversed()
    .map((entry) => createEntryRow(entry, chartedIds.has(entry.set_id)));
  return [...chartedRows, ...entryRows].map((row, index) => ({
    ...row,
    key: `${index} ${row.name}`,
  }));
}

function renderHeading(row) {
  const serials = createElement("b", ` ${row.serials.slice(0, 2).join(", ")}`);
  return [
    createElement("span.title", createSwatch(row.kind), row.title),
    createElement("span.targets", row.targetText),
    createElement("small.wide", row.summary),
    createElement("code.wide", row.name, serials),
  ];
}

function renderDetails(row) {
  const serials = ["Serials", row.serials.join(", ")];
  const properties = createPropertyList(createSetIdProperty(row.name), serials, ...row.properties);
  return createElement("div.details", createPositionTable(row.versions), properties);
}

function showQueryStatus(headline, { warnings = [], isError = false } = {}) {
  const status = getElement("query-status");
  const warningElements = warnings.map((warning) => createElement("p.warning", warning));
  replaceChildren(status, [createElement("p", headline), ...warningElements]);
  status.classList.toggle("error", isError);
}

export class JournalPanel {
  #list;
  #leaflet;
  #searchArea = L.layerGroup();
  #latestQueryId = 0;

  constructor(map) {
    this.#leaflet = map.leaflet;
    this.#list = new RowList({
      container: getElement("journal-list"),
      map,
      renderHeading,
      renderDetails,
    });
    for (const form of [getElement("set-query"), getElement("position-query")]) {
      form.addEventListener("submit", (event) => {
        event.preventDefault();
        this.#submitQuery(form);
      });
    }
    this.#leaflet.on("click", ({ latlng }) => {
      if (getElement("journal").hidden) return;
      const position = [latlng.lat, latlng.wrap().lng];
      getElement("position-query").elements.near.value = formatDegreesMinutes(position);
    });
  }

  /** Queries the writes of `setId`. Without one, the first call queries the latest writes. */
  open(setId) {
    this.#leaflet.addLayer(this.#searchArea);
    this.#list.showOnMap({ shouldFit: true });
    const form = getElement("set-query");
    if (setId) {
      form.reset();
      form.elements.set.value = setId;
    }
    if (setId || this.#latestQueryId === 0) this.#submitQuery(form);
  }

  close() {
    this.#leaflet.removeLayer(this.#searchArea);
  }

  /** The query is sent in a POST body, so that no proxy logs a position or a serial. */
  async #submitQuery(form) {
    const queryId = ++this.#latestQueryId;
    const filledFields = [...new FormData(form)].filter(([, value]) => value.trim());
    const body = Object.fromEntries(filledFields);
    this.#searchArea.clearLayers();
    this.#list.setRows([], { emptyMessage: "" });
    showQueryStatus("Reading the journal…");

    let history;
    try {
      history = await fetchJson("v1/history", {
        method: "POST",
        body,
        timeoutSeconds: QUERY_TIMEOUT_SECONDS,
      });
    } catch (error) {
      if (queryId === this.#latestQueryId)
        showQueryStatus(error.message || "Sign in again.", { isError: true });
      return;
    }
    if (queryId !== this.#latestQueryId) return;
    const warnings = history.more ? [TRUNCATION_WARNING, ...history.warnings] : history.warnings;
    showQueryStatus(history.headline, { warnings });
    this.#list.setRows(buildRows(history), { emptyMessage: "No results." });
    if (history.near) this.#showSearchArea(history.near, history.within_nm);
  }

  #showSearchArea(center, radiusMiles) {
    const radius = radiusMiles * METRES_PER_NAUTICAL_MILE;
    const style = { color: getColor("journal"), weight: 1.5, dashArray: "5 5", fillOpacity: 0.05 };
    this.#searchArea.addLayer(L.circle(center, { radius, interactive: false, ...style }));
    if (this.#leaflet.hasLayer(this.#searchArea)) {
      this.#leaflet.fitBounds(L.latLng(center).toBounds(2.4 * radius), { animate: false });
    }
  }
}
