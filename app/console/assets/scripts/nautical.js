// NOAA's nautical chart layer: the page's only third-party request, made only after an opt-in.

import { createElement } from "dom";

const WMS_URL =
  "https://gis.charttools.noaa.gov/arcgis/rest/services/MCS/NOAAChartDisplay/MapServer/exts/MaritimeChartService/WMSServer";
const PRIVACY_WARNING =
  "This fetches the chart from NOAA, which then sees your IP address and the area that you view. " +
  "US waters only.";

export function addNauticalChartControl(leaflet) {
  const layer = L.tileLayer.wms(WMS_URL, {
    layers: "0,1,2,3,4,5,6,7",
    version: "1.3.0",
    format: "image/png",
    transparent: true,
    maxZoom: leaflet.getMaxZoom(),
    zIndex: 2,
    referrerPolicy: "no-referrer",
    attribution: "Chart: NOAA",
  });
  const errorMessage = createElement("p");
  layer.on("loading remove", () => {
    errorMessage.textContent = "";
  });
  layer.on("tileerror", () => {
    errorMessage.textContent = "A request to NOAA's chart service failed.";
  });

  const checkbox = createElement("input");
  checkbox.type = "checkbox";
  checkbox.addEventListener("change", () => {
    if (checkbox.checked) leaflet.addLayer(layer);
    else leaflet.removeLayer(layer);
  });

  const panel = createElement(
    "details.nautical",
    createElement("summary", "Nautical chart"),
    createElement("p", PRIVACY_WARNING),
    createElement("label", checkbox, " Show NOAA's chart"),
    errorMessage,
  );
  L.DomEvent.disableClickPropagation(panel);
  const control = L.control({ position: "topright" });
  control.onAdd = () => panel;
  control.addTo(leaflet);
}
