// A paginated list of rows. The selected row is expanded, and is highlighted on the map.
// On a row, Enter expands it, Escape returns to its marker, and Ctrl+C copies its set ID.
//
// A row has: `key` (unique), `name` (its set), `kind`, `title`, `versions` (`[label, positions]`
// pairs), `line` (the positions to draw), `isFinding` and `isRepeatable` (whether its set can have
// other rows).

import { createButton, createElement, replaceChildren, updateText, writeClipboard } from "dom";
import { formatNumber } from "format";

const PAGE_SIZE = 100;

function isSingleSet(rows) {
  return rows.length > 0 && rows.every((row) => row.name === rows[0].name);
}

export class RowList {
  #container;
  #map;
  #renderHeading;
  #renderDetails;
  #clusterNotice = createElement("div.cluster-notice");
  #listElement = createElement("ul.rows");
  #countElement = createElement("span.count");
  #pageButtons = createElement("span.pages");

  #rows = [];
  #clusterRows = null; // If a cluster is selected, the only rows that are listed.
  #selectedRow = null;
  #pageStart = 0;
  #emptyMessage = "";

  /** `renderHeading(row)` returns a row's summary, and `renderDetails(row)` its expanded part. */
  constructor({ container, map, renderHeading, renderDetails }) {
    this.#container = container;
    this.#map = map;
    this.#renderHeading = renderHeading;
    this.#renderDetails = renderDetails;
    this.#countElement.setAttribute("role", "status");
    const pager = createElement("div.pager", this.#countElement, this.#pageButtons);
    container.prepend(this.#clusterNotice, this.#listElement, pager);
    container.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.#returnToMarker();
    });
  }

  /**
   * Replaces the rows. If they all belong to one set, its first row is selected. With `isRefresh`,
   * the viewport, the page and the selection are preserved instead.
   */
  setRows(rows, { emptyMessage, isRefresh = false }) {
    const selectedKey = this.#selectedRow?.key;
    this.#rows = rows;
    this.#emptyMessage = emptyMessage;
    this.#selectedRow = selectedKey && rows.find((row) => row.key === selectedKey);

    if (isRefresh) {
      this.#clusterRows &&= this.#selectRowsOfSets(this.#clusterRows);
      if (this.#pageStart >= this.#listedRows.length) this.#pageStart = 0;
    } else {
      this.#clusterRows = null;
      this.#pageStart = 0;
      if (isSingleSet(rows)) this.#selectedRow ||= rows[0];
      if (this.#selectedRow) this.#goToPageOf(this.#selectedRow);
      this.#container.scrollTop = 0;
    }
    this.#render();
    this.showOnMap({ shouldFit: !isRefresh });
  }

  /** Does nothing while this list is hidden, because the map shows only the visible list. */
  showOnMap({ shouldFit }) {
    if (this.#container.closest("[hidden]")) return;
    const isSelectedSetOnly = Boolean(this.#selectedRow?.line.length) && isSingleSet(this.#rows);
    const onSelect = (markerRows) => this.#selectMarkerRows(markerRows);
    this.#map.showRows(this.#rows, onSelect, { shouldFit: shouldFit && !isSelectedSetOnly });
    this.#map.highlightRow(this.#selectedRow, { shouldFit: shouldFit && isSelectedSetOnly });
  }

  get #listedRows() {
    return this.#clusterRows ?? this.#rows;
  }

  #selectRowsOfSets(rows) {
    const names = new Set(rows.map((row) => row.name));
    return this.#rows.filter((row) => names.has(row.name));
  }

  #selectMarkerRows(markerRows) {
    this.#clusterRows = markerRows.length > 1 ? this.#selectRowsOfSets(markerRows) : null;
    const [row] = this.#clusterRows ?? markerRows;
    this.#goToPageOf(row);
    this.#selectRow(row, { shouldFit: false });
    const item = this.#listElement.querySelector(".selected");
    item.firstChild.focus({ preventScroll: true });
    (this.#clusterRows ? this.#clusterNotice : item).scrollIntoView({ block: "start" });
  }

  #goToPageOf(row) {
    const index = Math.max(0, this.#listedRows.indexOf(row));
    this.#pageStart = index - (index % PAGE_SIZE);
  }

  #selectRow(row, { shouldFit }) {
    this.#selectedRow = row;
    this.#render();
    this.#map.highlightRow(row, { shouldFit });
    this.#listElement.querySelector(".selected")?.scrollIntoView({ block: "nearest" });
  }

  /** Collapses the selected row. Focus stays on its heading if its set has no visible marker. */
  #returnToMarker() {
    const row = this.#selectedRow;
    if (!row) return;
    this.#focusSelectedHeading();
    this.#selectRow(null, { shouldFit: false });
    this.#map.focusMarker(row.name);
  }

  #focusSelectedHeading() {
    this.#listElement.querySelector(".selected > button")?.focus();
  }

  #render() {
    const rowCount = this.#listedRows.length;
    const pageEnd = Math.min(this.#pageStart + PAGE_SIZE, rowCount);
    const items = this.#listedRows
      .slice(this.#pageStart, pageEnd)
      .map((row) => this.#createItem(row));
    replaceChildren(this.#listElement, items);
    replaceChildren(this.#clusterNotice, this.#clusterRows ? this.#createClusterNotice() : []);
    replaceChildren(this.#pageButtons, [
      this.#pageStart > 0 && this.#createPageButton("Previous", -PAGE_SIZE),
      pageEnd < rowCount && this.#createPageButton("Next", PAGE_SIZE),
    ]);

    const range = `${formatNumber(this.#pageStart + 1)} to ${formatNumber(pageEnd)}`;
    const countText = `Rows ${range} of ${formatNumber(rowCount)}`;
    updateText(this.#countElement, rowCount ? countText : this.#emptyMessage);
  }

  #createItem(row) {
    const isSelected = row === this.#selectedRow;
    const toggleRow = (event) => {
      // A drag that selects text in the heading also fires a click.
      const selection = getSelection();
      const hasSelectedText = selection.toString() && heading.contains(selection.anchorNode);
      if (event.detail > 0 && hasSelectedText) return;
      this.#selectRow(isSelected ? null : row, { shouldFit: true });
    };
    const heading = createButton(".heading", toggleRow, ...this.#renderHeading(row));
    heading.addEventListener("keydown", (event) => {
      const isCopyShortcut = event.key === "c" && (event.ctrlKey || event.metaKey);
      if (isCopyShortcut && !getSelection().toString()) writeClipboard(row.name);
    });
    heading.dataset.key = row.key;
    heading.setAttribute("aria-expanded", String(isSelected));
    if (!isSelected) return createElement("li", heading);
    return createElement("li.selected", heading, this.#renderDetails(row));
  }

  #createClusterNotice() {
    const listAllRows = () => {
      this.#clusterRows = null;
      this.#goToPageOf(this.#selectedRow);
      this.#selectRow(this.#selectedRow, { shouldFit: false });
      this.#focusSelectedHeading();
    };
    return [
      createElement("span", "Only the sets at the selected position are listed."),
      createButton("", listAllRows, "List all"),
    ];
  }

  #createPageButton(label, rowOffset) {
    const changePage = () => {
      this.#pageStart += rowOffset;
      this.#render();
      this.#listElement.querySelector("button").focus();
    };
    return createButton("", changePage, label);
  }
}
