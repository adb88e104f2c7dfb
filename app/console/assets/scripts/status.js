// The status panel: a card for each target, the advice for the selected one, and the overrides.

import {
  createButton,
  createCommandBlock,
  createElement,
  getElement,
  replaceChildren,
  updateChildren,
  updateText,
} from "dom";
import {
  computeElapsedSeconds,
  formatCount,
  formatDuration,
  formatNumber,
  formatTime,
} from "format";

const LABELS_BY_STATE = { fresh: "Fresh", stale: "Stale", paused: "Paused" };
const LABELS_BY_OVERRIDE_MODE = { hide: "Hidden", keep: "Kept" };

/** Counts each condition code once for each connection, and the service's own. */
export function countConditions(status) {
  let count = status.conditions.length;
  for (const connection of status.connections) {
    const conditions = [connection, ...connection.destinations].flatMap((part) => part.conditions);
    count += new Set(conditions.map((condition) => condition.code)).size;
  }
  return count;
}

/** A connection whose targets are not known yet gets one card of its own. */
function buildCards(connection) {
  const targets = connection.destinations.length ? connection.destinations : [connection];
  return targets.map((target) => {
    const inherited = target === connection ? [] : connection.conditions;
    const conditions = [...target.conditions, ...inherited];
    const advice = target === connection ? target.next : [...target.next, ...connection.next];
    const isFailing = target.state !== "paused" && Boolean(target.error);
    const isUnhealthy = conditions.length > 0 || isFailing;
    const hasAdvice = isUnhealthy || advice.length > 0;
    return {
      key: `${connection.id} ${target.name}`,
      connection,
      target,
      conditions,
      advice,
      isUnhealthy,
      hasAdvice,
    };
  });
}

function formatConditionCode(code) {
  return code[0].toUpperCase() + code.slice(1).replaceAll("_", " ");
}

function getStateLabel({ target, conditions, isUnhealthy }) {
  if (conditions.length > 1) return formatCount(conditions.length, "condition");
  if (conditions.length === 1) return formatConditionCode(conditions[0].code);
  if (isUnhealthy) return "Failing";
  if (target.state === "fresh" && !target.last_success) return "Pending";
  return LABELS_BY_STATE[target.state];
}

function formatCounts({ connection, target }) {
  const parts = [
    connection.name,
    connection.dry_run && "dry run",
    Number.isInteger(target.live) && `${formatNumber(target.live)} live`,
    target.held_count && `${formatNumber(target.held_count)} blocked`,
    target.ghost_count && `${formatNumber(target.ghost_count)} orphaned`,
    target.set_aside_count && `${formatNumber(target.set_aside_count)} skipped`,
  ];
  // No-break spaces keep each count on the same line as its label.
  const unbreakableParts = parts.filter(Boolean).map((part) => part.replaceAll(" ", "\u00a0"));
  return unbreakableParts.join(" · ");
}

function formatLastSuccess(target, now) {
  if (!target.last_success) return "no successful run yet";
  return `synced ${formatDuration(computeElapsedSeconds(target.last_success, now))} ago`;
}

function createConditionElement({ code, since, message }) {
  const label = createElement("b", formatConditionCode(code));
  return createElement("p.condition", label, ` since ${formatTime(since)}. ${message}`);
}

function createAdviceElements({ connection, target, conditions, advice }) {
  const heading = createElement("h3", `${target.name} (${connection.name})`);
  const elements = [heading, ...conditions.map(createConditionElement)];

  // The error of a run that only blocked changes repeats the changes_blocked condition.
  const isBlockedOnly = target.next[0]?.kind === "brake";
  if (target.error && !isBlockedOnly) elements.push(createElement("p", target.error));

  for (const { text, command } of advice) {
    elements.push(createElement("div", text, command && createCommandBlock(command)));
  }
  return elements;
}

export class StatusPanel {
  #status;
  #selectedKey; // Undefined selects the first unhealthy card, and null selects none.

  setStatus(status) {
    this.#status = status;
    renderOverrides(status.connections.flatMap((connection) => connection.overrides));
    updateChildren(getElement("service-conditions"), status.conditions.map(createConditionElement));

    const cards = status.connections.flatMap(buildCards);
    cards.sort((left, right) => right.isUnhealthy - left.isUnhealthy);
    const selectedCard = cards.find((card) =>
      this.#selectedKey === undefined ? card.isUnhealthy : card.key === this.#selectedKey,
    );

    const elements = cards.map((card) => this.#createCardElement(card, card === selectedCard));
    if (cards.length === 0)
      elements.push(createElement("li.target.idle", "No run is recorded yet."));
    replaceChildren(getElement("targets"), elements);
    updateChildren(
      getElement("advice"),
      selectedCard?.hasAdvice ? createAdviceElements(selectedCard) : [],
    );
  }

  #createCardElement(card, isSelected) {
    const element = createElement(
      "li.target",
      createElement("b", card.target.name),
      createElement("span.state", getStateLabel(card)),
      createElement("small.wide", formatCounts(card)),
      createElement("small", formatLastSuccess(card.target, this.#status.at)),
    );
    const isIdle = card.target.state === "paused" || !card.target.last_success;
    element.classList.toggle("unhealthy", card.isUnhealthy);
    element.classList.toggle("idle", isIdle && !card.isUnhealthy);

    if (card.hasAdvice) {
      const toggleAdvice = () => {
        this.#selectedKey = isSelected ? null : card.key;
        this.setStatus(this.#status);
      };
      const button = createButton(".link", toggleAdvice, "What to do");
      button.dataset.key = card.key;
      button.setAttribute("aria-expanded", String(isSelected));
      element.append(button);
    }
    return element;
  }
}

function renderOverrides(overrides) {
  const items = overrides.map((override) =>
    createElement(
      "li",
      createElement("b", `${LABELS_BY_OVERRIDE_MODE[override.mode]} `),
      createElement("code", override.set_id),
      ` until ${formatTime(override.until)}: ${override.reason}`,
    ),
  );
  getElement("overrides").hidden = overrides.length === 0;
  updateText(getElement("override-count"), formatCount(overrides.length, "active override"));
  updateChildren(getElement("override-list"), items);
}
