// Turns Markdown into elements that run nothing and fetch nothing. Whatever Markdown would hide is shown.
//
// There are three guards, one behind the other: markdown-it writes no raw HTML and no image, DOMPurify lets only some
// tags through, and the server's Content-Security-Policy forbids the rest.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import DOMPurify from "./libraries/dompurify/purify.es.mjs";
import hljs from "./libraries/highlight.js/highlight.min.js";
import MarkdownIt from "./libraries/markdown-it/markdown-it.esm.min.mjs";

const LINKS = /^(https?:\/\/|mailto:)/i;
const ALLOWED = {
  ALLOWED_TAGS: "p br hr h3 h4 h5 h6 blockquote ul ol li pre code em strong s a span table thead tbody tr th td".split(
    " ",
  ),
  ALLOWED_ATTR: ["href", "class", "value"],
  ADD_URI_SAFE_ATTR: ["value"],
  ALLOW_DATA_ATTR: false,
  ALLOWED_URI_REGEXP: LINKS,
  RETURN_DOM_FRAGMENT: true,
};
const LONGEST_HIGHLIGHTED = 30_000; // characters; some grammars take more than linear time
const DEEPEST = 24; // levels of quotes and lists. Far below that, markdown-it would drop the text

const parser = new MarkdownIt({ html: false, linkify: true, breaks: true });
const { escapeHtml } = parser.utils;
const { rules } = parser.renderer;

parser.validateLink = (address) => LINKS.test(address); // any other stays text
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // main.py and README.md are no addresses
parser.disable("reference"); // a line such as "[1]: https://..." would vanish, and a block could depend on a later one

/** What is nested too deeply stays as it was written. */
parser.block.ruler.before("table", "too_deep", (state, start, end) => {
  if (state.level < DEEPEST) return false;
  state.line = start + 1;
  while (state.line < end && state.sCount[state.line] >= state.blkIndent) state.line++;
  state.push("code_block", "code", 0).content = state.getLines(start, state.line, state.blkIndent, true);
  return true;
});

const TEX_FORMS = [
  /\\\((?:(?!\\\()[^]){1,2000}?\\\)/, // \( ... \)
  /\\\[(?:(?!\\\[)[^]){1,2000}?\\\]/, // \[ ... \]
  /\$\$[^$]{1,2000}\$\$/,
  /\$(?!\s)[^$\n`]{0,200}[^$\s`]\$(?![\w*])/, // $ ... $, but not what lies between two prices
];
const TEX = new RegExp(TEX_FORMS.map(({ source }) => source).join("|"), "y");

/** TeX stays as it was written, with its backslashes, stars and underscores. */
parser.inline.ruler.before("escape", "tex", (state, isSilent) => {
  TEX.lastIndex = state.pos;
  const [found] = TEX.exec(state.src) ?? [];
  if (!found || state.pos + found.length > state.posMax) return false;
  if (!isSilent) state.pending += found;
  state.pos += found.length;
  return true;
});

/** A row with more cells than its table's head keeps them, in its last one. */
parser.core.ruler.after("block", "further_cells", ({ src, tokens }) => {
  let lines, row, columns, isBody;
  tokens.forEach((token, index) => {
    if (token.type === "thead_open" || token.type === "tbody_open") isBody = token.type === "tbody_open";
    if (token.type === "tr_open") [row, columns] = [token, 0];
    if (token.type === "td_open") columns++;
    if (token.type !== "tr_close" || !isBody) return;
    const line = (lines ??= src.split("\n"))[row.map[0]].replace(/^[\s>]*\|?/, "").trimEnd();
    const cells = line.replace(/(?<!\\)\|$/, "").split(/(?<!\\)\|/);
    if (cells.length > columns)
      tokens[index - 2].content = cells
        .slice(columns - 1)
        .join("|")
        .trim();
  });
});

/** Headings go below the page's own, and items keep their numbers. Alignment is a class, since styles are forbidden. */
parser.core.ruler.push("page_tags", ({ tokens }) => {
  for (const token of tokens) {
    if (token.type.startsWith("heading_")) token.tag = `h${Math.min(6, Number(token.tag[1]) + 2)}`;
    if (token.type === "list_item_open" && token.info) token.attrSet("value", token.info);
    if (token.attrGet("style")) token.attrs = [["class", token.attrGet("style").replace("text-align:", "align-")]];
  }
});

/** A link's title is shown after it, and its tooltip is where it leads. */
rules.link_open = (tokens, index, _, env) => {
  env.title = tokens[index].attrGet("title");
  return `<a href="${escapeHtml(tokens[index].attrGet("href"))}">`;
};
rules.link_close = (tokens, index, _, env) => `</a>${env.title ? ` (${escapeHtml(env.title)})` : ""}`;

/** An image is a link, which only a click follows. */
rules.image = (tokens, index) => {
  const image = tokens[index];
  const words = [image.content, image.attrGet("title"), image.attrGet("src")].filter(Boolean).join(", ");
  return `<a href="${escapeHtml(image.attrGet("src"))}">Image: ${escapeHtml(words)}</a>`;
};

rules.fence = (tokens, index) => {
  const { content, info } = tokens[index];
  const [language] = info.trim().split(/\s/);
  const isHighlighted = hljs.getLanguage(language) && content.length <= LONGEST_HIGHLIGHTED;
  const code = isHighlighted ? hljs.highlight(content, { language }).value : escapeHtml(content);
  return `<pre><span>${escapeHtml(info.trim())}</span><code>${code}</code></pre>`;
};

export function render(text) {
  const fragment = DOMPurify.sanitize(parser.render(text), ALLOWED);
  for (const link of fragment.querySelectorAll("a")) {
    if (!link.textContent.trim()) link.append(link.href);
    Object.assign(link, { title: link.href, target: "_blank", rel: "noopener noreferrer" });
  }
  for (const block of fragment.children) block.dir = "auto";
  for (const pre of fragment.querySelectorAll("pre")) {
    const button = copyButton("Copy the code", () => button.closest(".code").lastChild.textContent.replace(/\n$/, ""));
    const info = pre.querySelector(":scope > span") ?? element("span");
    pre.tabIndex = 0; // so that the keyboard can scroll it
    wrap(pre, element("div", { class: "code" }, element("div", { class: "code-head" }, info, button)));
  }
  for (const table of fragment.querySelectorAll("table")) wrap(table, element("div", { class: "table", tabindex: 0 }));
  return fragment;
}

function wrap(inner, outer) {
  inner.replaceWith(outer);
  outer.append(inner);
}

/** The length of the start of `text` whose blocks are finished, whatever may follow. */
export function finishedLength(text) {
  const starts = [0, ...[...text.matchAll(/\r\n?|\n/g)].map((match) => match.index + match[0].length)];
  const tokens = [];
  parser.block.parse(text.replace(/\r\n?/g, "\n"), parser, {}, tokens);
  // What kind of block a line begins is certain once the next line is whole too, which could make it a table's head.
  const certain = tokens.findLast(({ level, map }) => level === 0 && map && map[0] + 2 < starts.length);
  return certain ? starts[certain.map[0]] : 0;
}
