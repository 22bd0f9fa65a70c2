// Builds the page's elements. Text only ever becomes a text node, so no name can become markup.

export const byId = (id) => document.getElementById(id);

/** An element. Children that are null, undefined or false are left out. */
export function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    made.setAttribute(name, value);
  }
  made.append(...children.flat().filter((child) => child != null && child !== false));
  return made;
}

/** A word in the colour of its level: good, busy, warning, problem or quiet. */
export const badge = (level, text) => element("span", { class: `badge ${level}` }, text);

const shownMarkup = new WeakMap();

/** Replaces the children, unless they are the same. That keeps the focus, and any selected text. */
export function show(parent, children) {
  const markup = children.map((child) => child.outerHTML).join("");
  if (shownMarkup.get(parent) === markup) {
    return;
  }
  shownMarkup.set(parent, markup);
  const focusable = () => [...parent.querySelectorAll("button, [tabindex]")];
  const focusIndex = focusable().indexOf(document.activeElement);
  parent.replaceChildren(...children);
  focusable()[focusIndex]?.focus({ preventScroll: true });
}

/** Sets a text only if it differs, since a screen reader announces each change. */
export function setText(target, text) {
  if (target.textContent !== text) {
    target.textContent = text;
  }
}

/** A table with a header. On a narrow screen each cell shows its column's name itself. */
export function table(header, rows) {
  const cell = (content, index) => element("td", { "data-label": header[index] }, content);
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, header.map((name) => element("th", { scope: "col" }, name)))),
    element("tbody", {}, rows.map((row) => element("tr", {}, row.map(cell)))),
  );
}

/** A command, with a button that copies it. */
export function copyable(text, label = "") {
  const code = element("code", {}, text);
  const button = element("button", { type: "button", "aria-label": `Copy: ${text}` }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = (await copy(code)) ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
  return element("div", { class: "command" }, label && badge("quiet", label), code, button);
}

/** Browsers give the clipboard only to pages on loopback or with TLS. Elsewhere the text is selected. */
async function copy(code) {
  try {
    await navigator.clipboard.writeText(code.textContent);
    return true;
  } catch {
    getSelection().selectAllChildren(code);
    return false;
  }
}
