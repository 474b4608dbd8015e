// A model's message: the wait for it, its reasoning, its answer and its speed.

import { copyButton } from "./clipboard.js";
import { counted, element, iconButton } from "./dom.js";
import { Legend, Tokens } from "./guesses.js";
import { StreamedMarkdown } from "./streamed_markdown.js";
import { Versions } from "./versions.js";

// The browser's own layout takes longer as a text grows, so a text is shown anew only once it has grown by this share.
const LEAST_GROWTH = 1 / 1000;

export class ReplyView {
  #shown = { reasoning: 0, content: 0 }; // characters
  #waitLabel = element("span", { role: "status" });
  #waitBar = element("progress");
  #wait = element("label", { class: "wait" }, this.#waitLabel, this.#waitBar);
  #summary = element("summary");
  #fold = element("details", { class: "fold", ontoggle: () => this.progress() }, this.#summary);
  #error = element("p", { class: "error", role: "alert" });
  #note = element("p", { class: "note" });
  #speed = element("span", { class: "speed" });

  /** `actions` has `retry` and `showVersion`, which get a message. */
  constructor(conversation, message, actions, showsGuesses) {
    Object.assign(this, { conversation, message });
    const Text = showsGuesses ? Tokens : StreamedMarkdown;
    this.reasoning = new Text(message, "reasoning");
    this.answer = new Text(message, "content");
    this.legend = showsGuesses ? new Legend(message) : null;
    this.versions = new Versions(conversation, message, actions.showVersion);
    this.copy = copyButton("Copy", () => message.content);
    this.retry = iconButton("retry", "Retry", () => actions.retry(message));
    this.#fold.append(this.reasoning.element);
    this.element = element(
      "article",
      { class: "reply" },
      element("h2", { class: "unseen" }, message.model),
      ...[this.#wait, this.#fold, this.answer.element, this.legend?.element ?? "", this.#note, this.#error],
      element("footer", {}, this.versions.element, this.copy, this.retry, this.#speed),
    );
  }

  get isRunning() {
    return this.conversation.running?.message === this.message;
  }

  update() {
    const { message, isRunning } = this;
    this.versions.update();
    this.copy.hidden = isRunning || !message.content;
    this.retry.hidden = isRunning;
    this.retry.disabled = Boolean(this.conversation.running);
    setText(this.#note, isRunning ? "" : endingOf(message));
    setText(this.#error, message.error ?? "");
    this.progress();
  }

  /** Updates what changes with each token. */
  progress() {
    const { message, isRunning } = this;
    const wait = isRunning && this.conversation.running.wait;
    this.#wait.hidden = !wait;
    if (wait) setText(this.#waitLabel, wait.label);
    if (wait && Number.isFinite(wait.share)) this.#waitBar.value = wait.share;
    else this.#waitBar.removeAttribute("value");

    const isThinking = isRunning && !message.content;
    this.#fold.hidden = !message.reasoning;
    this.#summary.classList.toggle("busy", isThinking);
    setText(this.#summary, isThinking ? "Thinking" : thoughtFor(message.reasoningSeconds));
    if (this.#fold.open) this.#show(this.reasoning, !isThinking);
    this.#show(this.answer, !isRunning);
    this.legend?.update();
    setText(this.#speed, wait ? "" : speedOf(message));
    this.#speed.title = detailsOf(message.timings);
  }

  #show(text, isWhole) {
    const { length } = this.message[text.part];
    if (!isWhole && length < this.#shown[text.part] * (1 + LEAST_GROWTH)) return;
    this.#shown[text.part] = length;
    text.update(isWhole);
  }
}

/** A screen reader would read an alert again whenever it is written. */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const thoughtFor = (seconds) => (seconds >= 1 ? `Thought for ${counted(Math.round(seconds), "second")}` : "Reasoning");

/** Empty for a reply that ended as it should, or with an error. */
export function endingOf({ finish, error, content }) {
  if (error) return "";
  if (finish === "length")
    return `Cut off${content ? "" : " before the answer"} by the limit on tokens, or a full context.`;
  if (!finish) return "Stopped.";
  return content ? "" : "The model gave no answer.";
}

function speedOf({ model, timings, guessed }) {
  if (!timings?.predicted_n) return model;
  const parts = [model, counted(timings.predicted_n, "token")];
  if (timings.predicted_per_second) parts.push(`${timings.predicted_per_second.toFixed(1)} tokens/s`);
  if (guessed) parts.push(`${Math.round((100 * guessed) / timings.predicted_n)}% guessed`);
  return parts.map((part) => part.replaceAll(" ", "\u00a0")).join(" · ");
}

function detailsOf(timings) {
  if (!timings) return "";
  const { prompt_n: read, prompt_ms: ms, cache_n: cached, draft_n: drafted, draft_n_accepted: accepted } = timings;
  const prompt = `Read ${counted(read, "token")} in ${(ms / 1000).toFixed(2)} s, and had ${cached} in the cache.`;
  return drafted ? `${prompt} Accepted ${accepted} of ${drafted} guesses.` : prompt;
}
