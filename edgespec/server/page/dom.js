// Makes elements. A string among the children always becomes text, never markup.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

/** The attributes whose names begin with "on" are listeners. */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) made.addEventListener(name.slice(2), value);
    else made.setAttribute(name, value);
  }
  made.append(...children);
  return made;
}

/** One of the symbols in index.html. */
export function icon(name) {
  const picture = document.createElementNS(SVG, "svg");
  picture.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#icon-${name}`);
  return picture;
}

export function iconButton(name, label, onclick) {
  return element("button", { type: "button", class: "icon", "aria-label": label, title: label, onclick }, icon(name));
}

/** Shows a dialog, and gives the value of the button that closed it. That is empty for Escape. */
export function ask(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

/** A phone's keyboard has no Shift-Enter, so there Enter begins a new line. */
export function isSendKey(event) {
  const isComposing = event.isComposing || event.keyCode === 229; // Safari tells only by the code
  const hasKeyboard = !isTouched() || event.ctrlKey || event.metaKey;
  return event.key === "Enter" && !event.shiftKey && !event.altKey && !isComposing && hasKeyboard;
}

export const isTouched = () => matchMedia("(pointer: coarse)").matches;

/** Gives a textarea the height of its text. */
export function fit(field) {
  field.style.height = "auto";
  field.style.height = `${field.scrollHeight}px`;
}

export const counted = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
