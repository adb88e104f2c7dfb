// The gear markers. Each is a button, and overlapping markers form a cluster with a count.
// A trawl has its marker at its first end, and also a line and a smaller marker at its last end.

import { getColor } from "colors";
import { createElement } from "dom";
import { formatCompactNumber, formatCount, formatNumber } from "format";
import { createOverlapTest } from "geometry";

const MAX_SPARSE_SET_COUNT = 400;
const SPARSE_CLUSTER_RADIUS_PIXELS = 28;
const DENSE_CLUSTER_RADIUS_PIXELS = 64;
const MAX_TRAWL_LINE_COUNT = 2000;
const MIN_TRAWL_LINE_PIXELS = 10;
const MIN_RING_FRACTION = 0.08; // One finding among thousands of sets must remain visible.
const INDEX_DELTAS_BY_KEY = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 };

/** Returns one row for each set in `bounds`: the first, which is its most severe. */
function selectVisibleRows(rows, bounds) {
  const overlapsBounds = createOverlapTest(bounds);
  return rows.filter((row) => !row.isMarkedByEarlierRow && overlapsBounds(row.line));
}

/**
 * Clusters `rows` by the position at `lineIndex` of their lines. Only `exactZoom` is indexed, since
 * indexing all 20 zoom levels takes seconds for a large fleet.
 */
function clusterRows(rows, lineIndex, exactZoom) {
  const zoom = Math.floor(exactZoom);
  const isDense = rows.length > MAX_SPARSE_SET_COUNT;
  const radiusPixels = isDense ? DENSE_CLUSTER_RADIUS_PIXELS : SPARSE_CLUSTER_RADIUS_PIXELS;
  const radius = radiusPixels / 2 ** (exactZoom - zoom);
  const features = rows.map((row) => ({
    properties: row,
    geometry: { type: "Point", coordinates: row.line.at(lineIndex).toReversed() },
  }));
  const index = new Supercluster({ minZoom: zoom, maxZoom: zoom, radius, extent: 256 }).load(
    features,
  );
  return index.getClusters([-180, -90, 180, 90], zoom).map((feature) => {
    const { cluster: isCluster, cluster_id: clusterId } = feature.properties;
    const members = isCluster ? index.getLeaves(clusterId, Infinity) : [feature];
    return {
      position: feature.geometry.coordinates.toReversed(),
      rows: members.map((member) => member.properties),
    };
  });
}

/** Returns a CSS gradient with a sector for each kind, in proportion to its row count. */
function buildRingGradient(rows) {
  const rowsByKind = Map.groupBy(rows, (row) => row.kind);
  const sectors = [...rowsByKind.keys()].sort().map((kind) => ({
    color: getColor(kind),
    weight: Math.max(rowsByKind.get(kind).length / rows.length, MIN_RING_FRACTION),
  }));
  const totalWeight = sectors.reduce((sum, sector) => sum + sector.weight, 0);
  const colorStops = [];
  let endTurn = 0;
  for (const { color, weight } of sectors) {
    endTurn += weight / totalWeight;
    colorStops.push(`${color} 0 ${endTurn}turn`);
  }
  return `conic-gradient(${colorStops.join(", ")})`;
}

function describeRows(rows) {
  if (rows.length === 1) return `${rows[0].title}: ${rows[0].name}`;
  const findingCount = rows.filter((row) => row.isFinding).length;
  const setCount = formatCount(rows.length, "set");
  return findingCount ? `${setCount}, ${formatNumber(findingCount)} with findings` : setCount;
}

function createMarkerButton(className, label, background) {
  const button = createElement(`button.${className}`);
  button.type = "button";
  button.tabIndex = -1;
  button.title = label;
  button.setAttribute("aria-label", label);
  button.style.background = background;
  return button;
}

export class MarkerLayer {
  #map;
  #layers = L.layerGroup();
  #rows = [];
  #focusableMarkers = []; // `{ button, rows }` for each marker in the viewport, west to east.
  #onActivate;

  constructor(map) {
    this.#map = map;
    map.addLayer(this.#layers);
    map.on("moveend", () => this.render());
  }

  /** Takes effect at the next `render`. `onActivate` receives a marker's rows and positions. */
  setRows(rows, onActivate) {
    const markedNames = new Set();
    for (const row of rows) {
      if (!row.isRepeatable || !row.line.length) continue;
      row.isMarkedByEarlierRow = markedNames.has(row.name);
      markedNames.add(row.name);
    }
    this.#rows = rows;
    this.#onActivate = onActivate;
  }

  render() {
    const focusedMarker = this.#focusableMarkers.find(
      ({ button }) => button === document.activeElement,
    );
    const viewport = this.#map.getBounds();
    const rows = selectVisibleRows(this.#rows, viewport.pad(0.1));
    this.#layers.clearLayers();
    if (rows.length <= MAX_TRAWL_LINE_COUNT) this.#addTrawls(rows);

    const clusters = clusterRows(rows, 0, this.#map.getZoom());
    clusters.sort((left, right) => left.position[1] - right.position[1]);
    this.#focusableMarkers = [];
    for (const cluster of clusters) {
      const button = this.#addSetMarker(cluster);
      if (viewport.contains(cluster.position))
        this.#focusableMarkers.push({ button, rows: cluster.rows });
    }

    // A roving tabindex makes all markers one tab stop; otherwise hundreds would precede the list.
    const [firstMarker] = this.#focusableMarkers;
    if (firstMarker) firstMarker.button.tabIndex = 0;
    if (focusedMarker && !this.focusMarker(focusedMarker.rows[0].name)) {
      (firstMarker?.button ?? this.#map.getContainer()).focus({ preventScroll: true });
    }
  }

  /** Returns whether the set has a marker in the viewport. */
  focusMarker(setName) {
    const marker = this.#focusableMarkers.find(({ rows }) =>
      rows.some((row) => row.name === setName),
    );
    if (marker) this.#moveFocus(marker);
    return Boolean(marker);
  }

  #addSetMarker({ position, rows }) {
    const hasFinding = rows.some((row) => row.isFinding);
    let button;
    let sizePixels;
    if (rows.length === 1) {
      button = createMarkerButton("marker", describeRows(rows), getColor(rows[0].kind));
      sizePixels = hasFinding ? 18 : 12;
    } else {
      button = createMarkerButton("marker.cluster", describeRows(rows), buildRingGradient(rows));
      button.append(createElement("span", formatCompactNumber(rows.length)));
      sizePixels = Math.round(8 * Math.log10(rows.length)) + (hasFinding ? 21 : 16);
    }
    button.addEventListener("keydown", (event) => this.#handleArrowKey(event));

    const icon = L.divIcon({ html: button, className: "", iconSize: [sizePixels, sizePixels] });
    const marker = L.marker(position, {
      icon,
      keyboard: false,
      zIndexOffset: hasFinding ? 1000 : 0,
    });
    marker.on("click", () => this.#activateRows(rows, 0)).addTo(this.#layers);
    return button;
  }

  /** Every trawl gets its line, even if its marker is in a cluster or outside the viewport. */
  #addTrawls(rows) {
    const trawls = rows.filter((row) => this.#measureLinePixels(row.line) >= MIN_TRAWL_LINE_PIXELS);
    for (const row of trawls) {
      const style = { color: getColor(row.kind), weight: 2.5, bubblingMouseEvents: false };
      const line = L.polyline(row.line, style);
      line.on("click", () => this.#activateRows([row], 0)).addTo(this.#layers);
    }
    for (const cluster of clusterRows(trawls, -1, this.#map.getZoom())) {
      const label = `Last end of ${describeRows(cluster.rows)}`;
      const button = createMarkerButton("trawl-end", label, getColor(cluster.rows[0].kind));
      const icon = L.divIcon({ html: button, className: "", iconSize: [9, 9] });
      const marker = L.marker(cluster.position, { icon, keyboard: false, zIndexOffset: -2000 });
      marker.on("click", () => this.#activateRows(cluster.rows, -1)).addTo(this.#layers);
    }
  }

  #measureLinePixels(line) {
    return this.#map.project(line[0]).distanceTo(this.#map.project(line.at(-1)));
  }

  #activateRows(rows, lineIndex) {
    const positions = rows.map((row) => row.line.at(lineIndex));
    this.#onActivate(rows, positions);
  }

  #handleArrowKey(event) {
    const indexDelta = INDEX_DELTAS_BY_KEY[event.key];
    if (!indexDelta) return;
    event.preventDefault();
    const markers = this.#focusableMarkers;
    const index = markers.findIndex(({ button }) => button === event.target);
    this.#moveFocus(markers.at((index + indexDelta) % markers.length));
  }

  #moveFocus(target) {
    for (const { button } of this.#focusableMarkers) button.tabIndex = -1;
    target.button.tabIndex = 0;
    target.button.focus({ preventScroll: true });
  }
}
