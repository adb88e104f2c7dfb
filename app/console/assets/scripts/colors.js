// The color of each row kind. Gear that a chart omits is red; gear with no finding is blue.

import { createElement } from "dom";

const COLORS_BY_KIND = {
  missing: "#d7191c",
  live_at_source: "#a50f52",
  unevenly_charted: "#f0705a",
  implausible_position: "#c400c4",
  sites_disagree: "#e0479e",
  held: "#7a1f00",
  outdated: "#9c6b30",
  position: "#e66101",
  details: "#b8860b",
  set_aside: "#5c4033",
  hauled_at_source: "#8e44d0",
  missing_at_source: "#1d1d24",
  only_on_hub: "#5a4fcf",
  duplicate: "#008c7a",
  held_back: "#56707f",
  long_soak: "#4d8f2f",
  overridden: "#00a3c4",
  warning: "#8a8a3c",
  unchecked: "#98a1a8",
  in_water: "#2b7bb9",
  journal: "#0b6b75",
};

export function getColor(kind) {
  return COLORS_BY_KIND[kind] ?? COLORS_BY_KIND.warning;
}

export function createSwatch(kind) {
  const swatch = createElement("span.swatch");
  swatch.style.background = getColor(kind);
  return swatch;
}
