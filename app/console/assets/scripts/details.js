// The components of an expanded row: its properties, and each system's positions.

import { createCopyButton, createElement } from "dom";
import { formatDecimalDegrees, formatDegreesMinutes } from "format";

/** Each property is `[label, ...contents]`. One whose first content is falsy is omitted. */
export function createPropertyList(...properties) {
  const list = createElement("dl");
  for (const [label, ...contents] of properties) {
    if (contents[0]) list.append(createElement("dt", label), createElement("dd", ...contents));
  }
  return list;
}

export function createSetIdProperty(setId) {
  return ["Set", createElement("code", setId), createCopyButton(setId, "the set ID")];
}

function getDeviceLabel(index, deviceCount) {
  if (deviceCount === 1) return "Position";
  if (index === 0) return "First end";
  if (index === deviceCount - 1) return "Last end";
  return `Device ${index + 1}`;
}

function createPositionItem(position, index, positions) {
  const text = formatDegreesMinutes(position);
  const label = getDeviceLabel(index, positions.length);
  const copyButton = createCopyButton(text, `${label.toLowerCase()} in degrees and minutes`);
  return createElement(
    "li",
    createElement("small", label),
    createElement("div", createElement("code", text), copyButton),
    createElement("small", formatDecimalDegrees(position)),
  );
}

/** Each version is `[label, positions]`. The map draws the first solid, and the others hollow. */
export function createPositionTable(versions) {
  const columns = versions.map(([label, positions], index) => {
    const heading = createElement("h3", label);
    if (versions.length > 1) {
      heading.append(createElement("small", index ? " (hollow markers)" : " (solid markers)"));
    }
    return createElement("div", heading, createElement("ol", ...positions.map(createPositionItem)));
  });
  return createElement("div.positions", ...columns);
}
