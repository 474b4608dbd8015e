// Shows a reply's text token by token, coloured by where each came from.

import { element } from "./dom.js";

// The model's own tokens. Any other source is the drafter that guessed it.
const OWN = {
  recovered: "the model's own, in place of a wrong guess",
  bonus: "the model's own, after guesses that were all right",
  plain: "the model's own, with no guess",
};

export const isGuess = (source) => !Object.hasOwn(OWN, source);

function token(source, text) {
  const [kind, title] = isGuess(source) ? ["guess", `guessed by ${source}`] : ["own", `${source}: ${OWN[source]}`];
  return element("span", { class: `token ${kind}`, "data-source": source, title }, text);
}

/** Of a message's `part`, which is "reasoning" or "content". It only ever appends. */
export class Tokens {
  element = element("div", { class: "tokens verbatim" });
  #shown = 0; // tokens
  #offset = 0; // in the text
  #line = null; // each is a block, so that the browser lays out only the last one again

  constructor(message, part) {
    this.message = message;
    this.part = part;
  }

  update() {
    for (const [source, reasoning, content] of this.message.tokens.slice(this.#shown)) {
      const length = this.part === "reasoning" ? reasoning : content;
      const text = this.message[this.part].slice(this.#offset, (this.#offset += length));
      for (const piece of text.match(/[^\n]*\n|[^\n]+/g) ?? []) {
        this.#line ??= this.element.appendChild(element("div", { dir: "auto" }));
        this.#line.append(token(source, piece));
        if (piece.endsWith("\n")) this.#line = null;
      }
      this.#shown++;
    }
  }
}

/** How many tokens came from each source. */
export class Legend {
  element = element("ul", { class: "legend", "aria-label": "Tokens by source" });
  #counts = new Map();
  #counted = 0;

  constructor(message) {
    this.message = message;
  }

  update() {
    const fresh = this.message.tokens.slice(this.#counted);
    if (!fresh.length) return;
    for (const [source] of fresh) this.#counts.set(source, (this.#counts.get(source) ?? 0) + 1);
    this.#counted += fresh.length;
    const sorted = [...this.#counts].sort(([a, ofA], [b, ofB]) => isGuess(b) - isGuess(a) || ofB - ofA);
    const label = (source) => (isGuess(source) ? `guessed by ${source}` : source);
    this.element.replaceChildren(
      ...sorted.map(([source, count]) =>
        element("li", {}, token(source, `${count.toLocaleString("en")} ${label(source)}`)),
      ),
    );
  }
}
