// Buttons that copy.

import { element, icon, iconButton } from "./dom.js";
import { announce, warn } from "./notices.js";

const SHOWN_MS = 1500;

/** `textOf` is called at the click. */
export function copyButton(label, textOf) {
  const button = iconButton("copy", label, async () => {
    if (!(await copy(textOf()))) return warn("clipboard", "The browser refused to copy. Select the text, and copy it.");
    announce("Copied");
    button.replaceChildren(icon("check"));
    setTimeout(() => button.replaceChildren(icon("copy")), SHOWN_MS);
  });
  return button;
}

/** A page on plain HTTP has no navigator.clipboard, unless its server is on the same machine. */
async function copy(text) {
  if (navigator.clipboard)
    return navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
  const focused = document.activeElement;
  const field = document.body.appendChild(element("textarea", { class: "unseen", readonly: "" }, text));
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused.focus({ preventScroll: true });
  return isCopied;
}
