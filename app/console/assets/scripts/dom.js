// DOM construction. Upstream text enters the page only through this module, as text nodes.

const COPY_FEEDBACK_MS = 1500;

export function getElement(id) {
  return document.getElementById(id);
}

/** Usage: `createElement("p.note", "text", child)`. Falsy children are omitted. */
export function createElement(selector, ...children) {
  const [tagName, ...classNames] = selector.split(".");
  const element = document.createElement(tagName);
  element.classList.add(...classNames);
  element.append(...children.filter(Boolean));
  return element;
}

export function createButton(classSelector, onClick, ...children) {
  const button = createElement(`button${classSelector}`, ...children);
  button.type = "button";
  button.addEventListener("click", onClick);
  return button;
}

/** `description` completes the accessible name "Copy …". */
export function createCopyButton(text, description) {
  const button = createButton(".copy", copyText, "Copy");
  button.setAttribute("aria-label", `Copy ${description}`);

  async function copyText() {
    const isCopied = await writeClipboard(text);
    button.textContent = isCopied ? "Copied" : "Not copied";
    setTimeout(() => (button.textContent = "Copy"), COPY_FEEDBACK_MS);
  }

  return button;
}

/** Returns whether the write succeeded. */
export async function writeClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page served over plain HTTP has no navigator.clipboard.
    const setClipboardData = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", setClipboardData, { once: true });
    return document.execCommand("copy");
  }
}

export function createCommandBlock(command) {
  const copyButton = createCopyButton(command, "the command");
  const block = createElement(
    "div",
    createElement("div.command", createElement("code", command), copyButton),
  );
  if (command.includes(" --connection ")) {
    block.append(createElement("small", "Add --config FILE, unless GEARSYNC_CONFIG is set."));
  }
  return block;
}

/** Replaces the children of `parent`. Focus moves to the new element with the same `data-key`. */
export function replaceChildren(parent, children) {
  const focusedKey = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...children.filter(Boolean));
  if (focusedKey) {
    parent.querySelector(`[data-key="${CSS.escape(focusedKey)}"]`)?.focus({ preventScroll: true });
  }
}

/** Replaces the children only if their text differs, which preserves a text selection in them. */
export function updateChildren(parent, children) {
  const elements = children.filter(Boolean);
  const text = elements.map((element) => element.textContent).join("");
  if (text !== parent.textContent) replaceChildren(parent, elements);
}

/** Sets the text only if it differs, since a screen reader announces each write. */
export function updateText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}
