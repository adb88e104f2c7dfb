// The entry point of the audit file, whose data is embedded in the page.

import { getElement } from "dom";
import { FindingsPanel } from "findings";
import { GearMap } from "map";
import { renderSummary } from "summary";

const feed = JSON.parse(getElement("feed").textContent);
renderSummary(feed);

const map = new GearMap();
new FindingsPanel(map).setFeed(feed);
map.addCoastline(JSON.parse(getElement("coastline").textContent));
