// Shows Markdown that grows, in time that is linear in its length.
//
// Finished blocks are rendered once. The rest is rendered again at each update, while it is short. A long rest, such as
// one big block of code, is rendered when it has grown by a share of itself, or when the page has been idle for far
// longer than that takes. In between, it gets plain text.

import { element } from "./dom.js";
import { finishedLength, render } from "./markdown.js";

const SHORT = 3000; // characters
const GROWTH = 1 / 16;
const IDLE = 10; // times what the last rendering took

/** Of a message's `part`, which is "reasoning" or "content". */
export class StreamedMarkdown {
  element = element("div", { class: "markdown" });
  #finished = 0; // characters in finished blocks
  #lastFinished = null; // the last node of those
  #rendered = 0; // characters that were shown as Markdown
  #shown = 0;
  #idleAt = 0; // by performance.now()

  constructor(message, part) {
    this.message = message;
    this.part = part;
  }

  update(isWhole) {
    const text = this.message[this.part];
    if (text.length === (isWhole ? this.#rendered : this.#shown)) return;
    const rest = this.#rendered - this.#finished;
    const hasGrown = text.length - this.#rendered > rest * GROWTH;
    if (isWhole || rest < SHORT || hasGrown || performance.now() > this.#idleAt) this.#render(text);
    else this.#end().append(text.slice(this.#shown));
    this.#shown = text.length;
  }

  #render(text) {
    const began = performance.now();
    const rest = text.slice(this.#finished);
    const length = finishedLength(rest);
    const finished = length ? [...render(rest.slice(0, length)).children] : [];
    const first = this.#lastFinished ? this.#lastFinished.nextSibling : this.element.firstChild;
    const nodes = patch(this.element, first, [...finished, ...render(rest.slice(length)).children]);
    this.#lastFinished = nodes[finished.length - 1] ?? this.#lastFinished;
    this.#finished += length;
    this.#rendered = text.length;
    this.#idleAt = performance.now() + IDLE * (performance.now() - began);
  }

  /** The innermost block at the end of the text. */
  #end() {
    let at = this.element;
    while (at.lastElementChild?.matches("div, pre, pre > code, p, ul, ol, li, blockquote")) at = at.lastElementChild;
    return at;
  }
}

/**
 * Makes the children of `parent`, from `first` on, like `wanted`, and gives them. It keeps every node that it can, so a
 * selection, a scrolled block of code and a button that is being pressed all outlast an update.
 */
function patch(parent, first, wanted) {
  let next = first;
  const nodes = wanted.map((node) => {
    if (!next) return parent.appendChild(node);
    const old = next;
    next = old.nextSibling;
    if (old.nodeType === Node.TEXT_NODE && node.nodeType === Node.TEXT_NODE && node.data.startsWith(old.data)) {
      if (node.length > old.length) old.appendData(node.data.slice(old.length));
    } else if (!old.cloneNode().isEqualNode(node.cloneNode())) {
      old.replaceWith(node);
      return node;
    } else if (old.nodeName !== "BUTTON" && !old.isEqualNode(node)) {
      patch(old, old.firstChild, [...node.childNodes]);
    }
    return old;
  });
  while (next) {
    const old = next;
    next = old.nextSibling;
    old.remove();
  }
  return nodes;
}
