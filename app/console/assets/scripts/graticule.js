// The map's reference overlays: the graticule, town labels, the scale and the cursor position.

import { createElement } from "dom";
import {
  METRES_PER_NAUTICAL_MILE,
  formatDegreesMinutes,
  formatLatitude,
  formatLongitude,
} from "format";

const PANE_NAME = "graticule";
const SPACINGS_IN_MINUTES = [
  0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 1800, 5400,
];
const MIN_SPACING_PIXELS = 130;
const LINE_STYLE = {
  color: "#41677d",
  opacity: 0.22,
  weight: 1,
  interactive: false,
  pane: PANE_NAME,
};
const MAX_TOWN_LABELS = 40;
const CHARACTER_WIDTH_PIXELS = 7;
const LABEL_MARGIN_PIXELS = [20, 18];

function createLabel(position, text, className) {
  const icon = L.divIcon({
    html: createElement("span", text),
    className: `label ${className}`,
    iconSize: [0, 0],
  });
  return L.marker(position, { icon, interactive: false, keyboard: false, pane: PANE_NAME });
}

/** Returns the round angles in a range that spans `pixelCount`, and the decimals to label them. */
function computeGridAngles(minDegrees, maxDegrees, pixelCount) {
  const minSpacing = ((maxDegrees - minDegrees) * 60 * MIN_SPACING_PIXELS) / pixelCount;
  const spacing =
    SPACINGS_IN_MINUTES.find((minutes) => minutes >= minSpacing) ?? SPACINGS_IN_MINUTES.at(-1);
  const angles = [];
  for (
    let index = Math.ceil((minDegrees * 60) / spacing);
    index * spacing <= maxDegrees * 60;
    index++
  ) {
    angles.push((index * spacing) / 60);
  }
  return {
    angles: angles.filter((angle) => Math.abs(angle) <= 180),
    decimals: Math.max(0, -Math.floor(Math.log10(spacing))),
  };
}

function createGridLayers(map) {
  const { lat: south, lng: west } = map.getBounds().getSouthWest();
  const { lat: north, lng: east } = map.getBounds().getNorthEast();
  const parallels = computeGridAngles(south, north, map.getSize().y);
  const meridians = computeGridAngles(west, east, map.getSize().x);
  const lines = [];
  const labels = [];
  for (const latitude of parallels.angles) {
    lines.push([L.latLng(latitude, west), L.latLng(latitude, east)]);
    labels.push(
      createLabel([latitude, east], formatLatitude(latitude, parallels.decimals), "parallel"),
    );
  }
  for (const longitude of meridians.angles) {
    lines.push([L.latLng(south, longitude), L.latLng(north, longitude)]);
    labels.push(
      createLabel([north, longitude], formatLongitude(longitude, meridians.decimals), "meridian"),
    );
  }
  return [L.polyline(lines, LINE_STYLE), ...labels];
}

/** Labels the most populous towns in the viewport, omitting labels that would overlap. */
function createTownLabels(map, coastlineCells) {
  const viewport = map.getBounds();
  const towns = coastlineCells
    .flatMap((cell) => cell.towns)
    .filter(([, latitude, longitude]) => viewport.contains([latitude, longitude]))
    .map(([name, latitude, longitude, population]) => ({
      name,
      position: [latitude, longitude],
      population,
    }))
    .sort((left, right) => right.population - left.population);
  const occupiedBoxes = [];
  const labels = [];
  for (const { name, position } of towns) {
    const textEnd = map.latLngToContainerPoint(position);
    const textStart = textEnd.subtract([name.length * CHARACTER_WIDTH_PIXELS, 0]);
    const box = L.bounds(textStart.subtract(LABEL_MARGIN_PIXELS), textEnd.add(LABEL_MARGIN_PIXELS));
    const isClipped = box.min.x < 0 || box.min.y < 0;
    if (isClipped || occupiedBoxes.some((occupied) => occupied.intersects(box))) continue;
    occupiedBoxes.push(box);
    labels.push(createLabel(position, name, "town"));
    if (labels.length === MAX_TOWN_LABELS) break;
  }
  return labels;
}

// Leaflet's scale control, with nautical miles as its second unit.
const NauticalScale = L.Control.Scale.extend({
  _updateImperial(maxMetres) {
    const maxMiles = maxMetres / METRES_PER_NAUTICAL_MILE;
    const miles = this._getRoundNum(maxMiles * 1000) / 1000;
    this._updateScale(this._iScale, `${miles} NM`, miles / maxMiles);
  },
});

function addCursorPosition(map) {
  const output = createElement("div.cursor-position");
  const control = L.control({ position: "bottomleft" });
  control.onAdd = () => output;
  control.addTo(map);
  map.on("mousemove", ({ latlng }) => {
    output.textContent = formatDegreesMinutes([latlng.lat, latlng.wrap().lng]);
  });
  map.on("mouseout", () => {
    output.textContent = "";
  });
}

export class Graticule {
  #map;
  #coastline;
  #layers = L.layerGroup();

  constructor(map, coastline) {
    this.#map = map;
    this.#coastline = coastline;
    map.createPane(PANE_NAME).setAttribute("aria-hidden", "true");
    map.addLayer(this.#layers);
    map.addControl(new NauticalScale());
    addCursorPosition(map);
    map.on("moveend", () => this.render());
  }

  render() {
    this.#layers.clearLayers();
    const townLabels = createTownLabels(this.#map, this.#coastline.cells);
    for (const layer of [...createGridLayers(this.#map), ...townLabels]) {
      this.#layers.addLayer(layer);
    }
  }
}
