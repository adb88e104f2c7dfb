// The map: the coastline, the graticule, site areas, the markers and the selected set's highlight.

import { CoastlineLayer } from "coastline";
import { createSwatch, getColor } from "colors";
import { createElement, getElement } from "dom";
import { computeBounds, unwrapLine } from "geometry";
import { Graticule } from "graticule";
import { MarkerLayer } from "markers";

const INITIAL_CENTER = [43, -68.5]; // The Gulf of Maine.
const INITIAL_ZOOM = 6;
const MAX_ZOOM = 19;
const MAX_FLEET_ZOOM = 11;
const MAX_SET_ZOOM = 13;
const MAX_COMPARISON_ZOOM = 16;
const MAX_CLUSTER_ZOOM_INCREMENT = 4;
const SAME_POSITION_METRES = 10;
const AREA_STYLE = { color: "#12303f", weight: 1.5, dashArray: "8 5", fillOpacity: 0.04 };

export class GearMap {
  #coastline = new CoastlineLayer();
  #areas = L.layerGroup();
  #highlight = L.layerGroup();
  #graticule;
  #markers;

  constructor() {
    this.leaflet = L.map("map", {
      minZoom: 0,
      maxZoom: MAX_ZOOM,
      zoomSnap: 0.25,
      fadeAnimation: false,
      preferCanvas: true,
    });
    this.leaflet.setView(INITIAL_CENTER, INITIAL_ZOOM);
    this.leaflet.attributionControl.setPrefix("Not for navigation | Leaflet");
    this.leaflet.addLayer(this.#coastline).addLayer(this.#areas).addLayer(this.#highlight);
    this.#graticule = new Graticule(this.leaflet, this.#coastline);
    this.#markers = new MarkerLayer(this.leaflet);
    new ResizeObserver(() => this.leaflet.invalidateSize()).observe(getElement("map"));
  }

  addCoastline(cells) {
    this.#coastline.addCells(cells);
    this.#graticule.render();
  }

  /** Outlines each area in which a site gets new gear. `geometry` is GeoJSON. */
  showSiteAreas(areas) {
    this.#areas.clearLayers();
    for (const { site, connection, geometry } of areas) {
      const outline = L.geoJSON(geometry, { style: AREA_STYLE, interactive: false });
      const text = createElement("span", `Area of ${site} (${connection})`);
      const icon = L.divIcon({ html: text, className: "label site-area", iconSize: [0, 0] });
      const label = L.marker(outline.getBounds().getSouthEast(), {
        icon,
        interactive: false,
        keyboard: false,
      });
      this.#areas.addLayer(outline).addLayer(label);
    }
  }

  /** `onSelect` receives the rows of an activated marker, unless zooming in can separate them. */
  showRows(rows, onSelect, { shouldFit }) {
    this.#markers.setRows(rows, (markerRows, positions) => {
      if (this.#canSeparate(positions)) this.#zoomToPositions(positions);
      else onSelect(markerRows);
    });
    const bounds = shouldFit && computeBounds(rows.map((row) => row.line));
    if (bounds) this.#fitBounds(bounds, MAX_FLEET_ZOOM);
    else this.#markers.render();
  }

  /** Circles the row's marker and draws each version of its set. A null `row` clears both. */
  highlightRow(row, { shouldFit }) {
    this.#highlight.clearLayers();
    if (!row?.line.length) return;

    const color = getColor(row.kind);
    const lines = row.versions.map(([, positions]) => unwrapLine(positions));
    for (const [index, line] of lines.entries()) {
      const isSolid = index === 0;
      const style = {
        color,
        interactive: false,
        fillColor: isSolid ? color : "#fff",
        fillOpacity: 1,
      };
      this.#highlight.addLayer(
        L.polyline(line, { ...style, weight: 3, dashArray: isSolid ? null : "4 7" }),
      );
      for (const position of line) {
        this.#highlight.addLayer(L.circleMarker(position, { ...style, radius: 5, weight: 2 }));
      }
    }

    const html = createElement("span", createSwatch(row.kind));
    const icon = L.divIcon({ html, className: "highlight", iconSize: [38, 38] });
    const options = { icon, interactive: false, keyboard: false, zIndexOffset: 2000 };
    this.#highlight.addLayer(L.marker(row.line[0], options));
    if (shouldFit) {
      this.#fitBounds(computeBounds(lines), lines.length > 1 ? MAX_COMPARISON_ZOOM : MAX_SET_ZOOM);
    }
  }

  /** Returns whether the set has a marker in the viewport. */
  focusMarker(setName) {
    return this.#markers.focusMarker(setName);
  }

  #canSeparate(positions) {
    const bounds = computeBounds([positions]);
    const diagonalMetres = bounds.getSouthWest().distanceTo(bounds.getNorthEast());
    return diagonalMetres > SAME_POSITION_METRES && this.leaflet.getZoom() < MAX_ZOOM;
  }

  #zoomToPositions(positions) {
    const bounds = computeBounds([positions]);
    const currentZoom = this.leaflet.getZoom();
    const fittingZoom = this.leaflet.getBoundsZoom(bounds.pad(0.2));
    const limitedZoom = Math.min(fittingZoom, currentZoom + MAX_CLUSTER_ZOOM_INCREMENT);
    this.leaflet.setView(bounds.getCenter(), Math.max(limitedZoom, currentZoom + 1), {
      animate: false,
    });
  }

  #fitBounds(bounds, maxZoom) {
    this.leaflet.invalidateSize();
    this.leaflet.fitBounds(bounds, { padding: [45, 45], maxZoom, animate: false });
  }
}
