// The findings panel: a filter button for each kind, a search field, and the rows with remedies.

import { createSwatch } from "colors";
import { createPositionTable, createPropertyList, createSetIdProperty } from "details";
import {
  createButton,
  createCommandBlock,
  createElement,
  getElement,
  replaceChildren,
  updateChildren,
} from "dom";
import { formatCount, formatNumber, formatTime, quoteShellArgument } from "format";
import { unwrapLine } from "geometry";
import { RowList } from "list";

const MAX_HEADING_SERIALS = 2;

/** Expands the feed's array rows, resolving their indexes into connections and remedies. */
function decodeRows(feed) {
  const kindsByCode = new Map(feed.kinds.map((kind) => [kind.code, kind]));
  return feed.rows.map((values) => {
    const [kind, name, connectionIndex, serials, deviceIds, deployedAt, versions, annotation] =
      values;
    const { title, group } = kindsByCode.get(kind);
    const isFinding = group === "difference" || group === "note";
    return {
      key: annotation ? `${connectionIndex} ${kind} ${name} ${annotation.detail}` : name,
      kind,
      title,
      name,
      serials,
      deviceIds,
      deployedAt,
      connectionName: feed.connections[connectionIndex].name,
      versions,
      line: unwrapLine(versions[0]?.[1] ?? []),
      isFinding,
      isRepeatable: isFinding,
      isMarkedByEarlierRow: false,
      detail: annotation?.detail ?? "",
      targetNames: annotation?.target_names ?? [],
      remedy: feed.remedies[annotation?.remedy_index],
      searchText: "",
    };
  });
}

function getSearchText(row) {
  if (!row.searchText) {
    const identifiers = [row.name, ...row.serials, ...row.deviceIds];
    const descriptions = [row.title, row.detail, ...row.targetNames, row.connectionName];
    row.searchText = [...identifiers, ...descriptions].join(" ").toLowerCase();
  }
  return row.searchText;
}

/** Accepts an ID in the forms that the commands accept, since sites differ in how they show one. */
function normalizeSearchTerm(term) {
  return term
    .replace(/^\{(.+)\}$/, "$1")
    .replace(/^([\da-f]{8})([\da-f]{4})([\da-f]{4})([\da-f]{4})([\da-f]{12})$/, "$1-$2-$3-$4-$5")
    .replace(/^edgetech_(?=.)/, "")
    .replace(/(?<=.)_[ab]$/, "");
}

function renderHeading(row) {
  const serials = row.serials.slice(0, MAX_HEADING_SERIALS);
  if (row.serials.length > MAX_HEADING_SERIALS) serials.push("…");
  return [
    createElement("span.title", createSwatch(row.kind), row.title),
    createElement("span.targets", row.targetNames.join(", ") || row.connectionName),
    row.detail && createElement("small.wide", row.detail),
    createElement(
      "code.wide",
      row.name,
      serials.length > 0 && createElement("b", ` ${serials.join(", ")}`),
    ),
  ];
}

function createExplainHint(query, connections) {
  const separator = query.startsWith("-") ? " -- " : " ";
  const argument = separator + quoteShellArgument(query);
  return [
    createElement(
      "p",
      "Hauled gear is not listed. To look up a set, serial or vessel in every system:",
    ),
    ...connections.map((connection) => createCommandBlock(connection.explain_command + argument)),
  ];
}

export class FindingsPanel {
  #rows = [];
  #kinds = [];
  #connections = [];
  #selectedKind = null;
  #onShowHistory;
  #list;

  /** `onShowHistory(setId)` is optional, since the audit file has no journal. */
  constructor(map, onShowHistory) {
    this.#onShowHistory = onShowHistory;
    this.#list = new RowList({
      container: getElement("finding-list"),
      map,
      renderHeading,
      renderDetails: (row) => this.#renderDetails(row),
    });
    getElement("clear-filters").addEventListener("click", () => this.#clearFilters());

    // The zero-delay timer lets queued keystrokes be handled before one slow filter pass.
    let debounceTimer;
    getElement("search").addEventListener("input", () => {
      clearTimeout(debounceTimer);
      debounceTimer = setTimeout(() => this.#applyFilters());
    });
  }

  /** Once there are rows, a new feed preserves the viewport, the filters and the selection. */
  setFeed(feed) {
    const isRefresh = this.#rows.length > 0;
    this.#rows = decodeRows(feed);
    this.#connections = feed.connections;
    this.#kinds = feed.kinds.filter((kind) => kind.count > 0);
    if (!this.#kinds.some((kind) => kind.code === this.#selectedKind)) this.#selectedKind = null;
    this.#applyFilters({ isRefresh });
  }

  showOnMap() {
    this.#list.showOnMap({ shouldFit: true });
  }

  #applyFilters({ isRefresh = false } = {}) {
    const query = getElement("search").value.trim();
    const terms = query.toLowerCase().split(/\s+/).filter(Boolean).map(normalizeSearchTerm);
    const matches = this.#rows.filter((row) =>
      terms.every((term) => getSearchText(row).includes(term)),
    );
    const matchesByKind = Map.groupBy(matches, (row) => row.kind);

    // A kind filter that would hide every search match is cleared.
    if (!matchesByKind.has(this.#selectedKind)) this.#selectedKind = null;
    const rows = matchesByKind.get(this.#selectedKind) ?? matches;

    const kindButtons = this.#kinds.map(({ code, title }) =>
      this.#createKindButton(code, title, matchesByKind.get(code)?.length ?? 0),
    );
    replaceChildren(getElement("kinds"), [
      this.#createKindButton(null, "All", matches.length),
      ...kindButtons,
    ]);

    const hasFailedSearch = Boolean(query) && matches.length === 0;
    getElement("clear-filters").hidden = !hasFailedSearch;
    const hint = hasFailedSearch ? createExplainHint(query, this.#connections) : [];
    updateChildren(getElement("explain-hint"), hint);

    const noMatchMessage = `No match in ${formatCount(this.#rows.length, "row")}.`;
    const emptyMessage = this.#rows.length ? noMatchMessage : "No gear to list.";
    this.#list.setRows(rows, { emptyMessage, isRefresh });
  }

  #clearFilters() {
    this.#selectedKind = null;
    getElement("search").value = "";
    getElement("search").focus();
    this.#applyFilters();
  }

  /** `matchCount` counts search matches, so that the buttons' counts sum to the list's. */
  #createKindButton(kind, title, matchCount) {
    const toggleKind = () => {
      this.#selectedKind = this.#selectedKind === kind ? null : kind;
      this.#applyFilters();
    };
    const count = createElement("b", formatNumber(matchCount));
    const button = createButton(
      ".kind",
      toggleKind,
      kind && createSwatch(kind),
      `${title} `,
      count,
    );
    button.dataset.key = title;
    button.disabled = matchCount === 0;
    button.setAttribute("aria-pressed", String(this.#selectedKind === kind && matchCount > 0));
    return button;
  }

  #renderDetails(row) {
    const otherFindings = this.#rows
      .filter((other) => other.name === row.name && other !== row)
      .map((other) => `${other.title}: ${other.detail}`);
    const details = createElement("div.details");
    if (row.remedy) {
      const heading = createElement("h3", "What to do");
      details.append(
        createElement(
          "div.remedy",
          heading,
          row.remedy.advice,
          createCommandBlock(row.remedy.command),
        ),
      );
    }
    details.append(
      createPositionTable(row.versions),
      createPropertyList(
        createSetIdProperty(row.name),
        ["Serials", row.serials.join(", ")],
        ["Device IDs", row.deviceIds.join(", ")],
        ["Deployed", row.deployedAt && formatTime(row.deployedAt * 1000)],
        ["Connection", row.connectionName],
        ["Also", otherFindings.join("; ")],
        ["Map", row.line.length === 0 && "The set has no position, so it has no marker."],
      ),
    );
    if (this.#onShowHistory) {
      details.append(createButton("", () => this.#onShowHistory(row.name), "Show its history"));
    }
    return details;
  }
}
