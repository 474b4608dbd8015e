// Has a model write a reply. Beside its `content`, that message has:
//
//   model             its name
//   reasoning         and `reasoningSeconds`, once the answer has begun
//   tokens            for each, its source and the lengths of what it added: [source, reasoning, content]
//   guessed           how many of those a drafter guessed
//   timings           as the server gives them
//   finish            "stop" or "length", or null if it was cut short
//   error             why it failed, if it did

import { listRunning, streamChat } from "./api.js";
import { counted } from "./dom.js";
import { isGuess } from "./guesses.js";
import { samplingOf } from "./settings.js";

const POLL_MS = 300;
const SAVE_MS = 2000;
const WAITING = { label: "Waiting for the model" };

/** Answers the message whose id is `parent`. */
export async function reply(conversation, model, parent) {
  const blank = { role: "assistant", model, content: "", reasoning: "", tokens: [], guessed: 0, finish: null };
  const running = { message: null, controller: new AbortController(), wait: WAITING };
  const message = (running.message = conversation.add(blank, parent));
  conversation.running = running;
  conversation.update({ model });

  const { settings } = conversation.chat;
  const request = { model, messages: historyOf(conversation.path, settings.system), ...samplingOf(settings) };
  const save = () => conversation.saveMessage(message);
  const saving = setInterval(save, SAVE_MS);
  addEventListener("pagehide", save);
  watchLoading(conversation, running);
  try {
    for await (const chunk of streamChat(request, running.controller.signal)) {
      take(chunk, running);
      conversation.notify("progress");
    }
  } catch (error) {
    if (!running.controller.signal.aborted) message.error = error.message;
  }
  clearInterval(saving);
  removeEventListener("pagehide", save);
  running.controller.abort();
  save();
  conversation.running = null;
  conversation.update();
}

/** A reply without an answer is left out. Many templates need the roles to alternate, so its neighbours are joined. */
function historyOf(path, system) {
  const turns = [];
  for (const { role, content, reasoning, images = [] } of path) {
    if (!content && !images.length) continue;
    if (turns.at(-1)?.role !== role) turns.push({ role, texts: [], images: [], reasoning });
    if (content) turns.at(-1).texts.push(content);
    turns.at(-1).images.push(...images);
  }
  const messages = turns.map(({ role, texts, images, reasoning }) => {
    const text = texts.join("\n\n");
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    const content = parts.length ? parts.concat(text ? [{ type: "text", text }] : []) : text;
    return { role, content, reasoning_content: reasoning || undefined };
  });
  return system?.trim() ? [{ role: "system", content: system }, ...messages] : messages;
}

function take(chunk, running) {
  const { message } = running;
  running.hasBegun = true;
  if (chunk.prompt_progress) {
    const { total, cache, processed } = chunk.prompt_progress;
    running.wait = {
      label: `Reading ${counted(total - cache, "token")}`,
      share: (processed - cache) / (total - cache),
    };
  }
  const [choice] = chunk.choices;
  for (const { source, reasoning_content: reasoning = "", content = "" } of choice?.sources ?? []) {
    running.wait = null;
    running.firstToken ??= performance.now();
    if (content && message.reasoning) message.reasoningSeconds ??= (performance.now() - running.firstToken) / 1000;
    message.reasoning += reasoning;
    message.content += content;
    message.tokens.push([source, reasoning.length, content.length]);
    if (isGuess(source)) message.guessed++;
  }
  message.timings = chunk.timings ?? message.timings;
  message.finish = choice?.finish_reason ?? message.finish;
}

/** A stream is silent while its model loads, so this asks. */
async function watchLoading(conversation, running) {
  const { model } = running.message;
  const isSilent = () => !running.hasBegun && !running.controller.signal.aborted;
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    const models = isSilent() ? await listRunning() : [];
    if (!isSilent()) return;
    // One that was asked for by an alias is listed under its own name.
    const own = models.filter((one) => one.model === model);
    const coming = (own.length ? own : models).find(({ state }) => state === "loading" || state === "waiting");
    const isCrowded = models.some((one) => one !== coming && one.requests);
    if (!coming) running.wait = WAITING;
    else if (coming.state === "loading") running.wait = { label: `Loading ${coming.model}`, share: coming.progress };
    else running.wait = { label: `Starting ${coming.model}${isCrowded ? " as soon as there is room" : ""}` };
    conversation.notify("progress");
  }
}
