// The page's summary: the headline, the row totals, what was compared and when, and what was not.

import { createElement, getElement, updateChildren, updateText } from "dom";
import { formatCount, formatNumber, formatTime } from "format";

const ALL_CLEAR_HEADLINE = "No differences";
const TOTAL_FORMATTERS_BY_GROUP = {
  difference: (count) => formatCount(count, "difference"),
  note: (count) => formatCount(count, "note"),
  unchecked: (count) => `${formatCount(count, "set")} not fully checked`,
  in_sync: (count) => `${formatCount(count, "set")} with no finding`,
};

function countGroupRows(feed, group) {
  const kinds = feed.kinds.filter((kind) => kind.group === group);
  return kinds.reduce((sum, kind) => sum + kind.count, 0);
}

function buildHeadline(feed, { isComplete, conditionCount }) {
  const differenceCount = countGroupRows(feed, "difference");
  const differences = formatCount(differenceCount, "difference");
  const parts = [];
  if (!feed.connections.some((connection) => connection.comparisons.length > 0)) {
    parts.push("Nothing was compared");
  } else if (!isComplete) {
    parts.push(differenceCount ? `Incomplete: ${differences} listed` : "Incomplete");
  } else if (differenceCount) {
    parts.push(differences);
  }
  if (conditionCount) parts.push(formatCount(conditionCount, "active condition"));
  return parts.join(" · ") || ALL_CLEAR_HEADLINE;
}

function formatTotals(feed) {
  const totals = [];
  for (const [group, formatTotal] of Object.entries(TOTAL_FORMATTERS_BY_GROUP)) {
    const rowCount = countGroupRows(feed, group);
    if (rowCount) totals.push(formatTotal(rowCount));
  }
  return totals.length ? `${formatNumber(feed.rows.length)} listed: ${totals.join(" + ")}` : "";
}

function createComparisonItem({ name, comparisons, live_count: liveCount, listed_at: listedAt }) {
  if (comparisons.length === 0) return null;
  const comparisonsByTime = Map.groupBy(comparisons, (comparison) => comparison.read_at);
  const clauses = [...comparisonsByTime].map(([readAt, group]) => {
    const targetNames = group.map((comparison) => comparison.target_name);
    return `${targetNames.join(", ")} at ${formatTime(readAt)}`;
  });
  let text = `: compared with ${clauses.join("; ")}.`;
  if (listedAt) {
    const isSameTime = comparisonsByTime.size === 1 && comparisonsByTime.has(listedAt);
    const time = isSameTime ? "" : ` at ${formatTime(listedAt)}`;
    text += ` Its source had ${formatCount(liveCount, "live set")}${time}.`;
  }
  return createElement("li", createElement("b", name), text);
}

/**
 * The live console also passes `liveState`: `staleReasons` (comparisons that are not recent),
 * `conditionCount`, and `headlineOverride` (set while the page's own data is not current).
 */
export function renderSummary(feed, liveState = {}) {
  const { staleReasons = [], conditionCount = 0, headlineOverride } = liveState;
  const reasons = [
    ...feed.connections.flatMap((connection) => connection.incomplete_reasons),
    ...staleReasons,
  ];
  const isComplete = reasons.length === 0;
  const headline = headlineOverride ?? buildHeadline(feed, { isComplete, conditionCount });

  updateText(getElement("headline"), headline);
  getElement("headline").classList.toggle("all-clear", headline === ALL_CLEAR_HEADLINE);
  updateText(getElement("totals"), formatTotals(feed));
  const reasonItems = reasons.map((reason) => createElement("li", reason));
  updateChildren(getElement("incomplete-reasons"), reasonItems);
  updateChildren(getElement("comparisons"), feed.connections.map(createComparisonItem));
}
