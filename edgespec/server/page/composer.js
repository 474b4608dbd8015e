// The field for the next message, with its images. Each conversation keeps its own draft.

import { byId, fit, isSendKey, isTouched } from "./dom.js";
import { readImage, thumbnails } from "./images.js";
import { checkSight } from "./models.js";
import { warn, withdraw } from "./notices.js";

const [form, field, files] = ["composer", "text", "files"].map(byId);
let conversation = null;
let attaching = Promise.resolve(); // files are read in order, and a message waits for its images

const imagesOf = (owner) => owner.drafts.get("images") ?? [];

export function showDraft(shown) {
  const typedEarly = conversation ? "" : field.value; // while the page was loading
  conversation = shown;
  field.value = (conversation.drafts.get("text") ?? "") + typedEarly;
  if (typedEarly) conversation.keepDraft("text", field.value);
  showImages();
  fit(field);
}

/** On a phone that would cover half the screen with a keyboard. */
export function focusComposer() {
  if (!isTouched()) field.focus();
}

export function refreshComposer() {
  const isRunning = Boolean(conversation.running);
  if (document.activeElement === byId(isRunning ? "send" : "stop")) focusComposer();
  byId("send").hidden = isRunning;
  byId("stop").hidden = !isRunning;
  byId("send").setAttribute("aria-disabled", isEmpty());
  checkSight(imagesOf(conversation).length > 0);
}

/** `maySend` says whether there is a model to answer. `send` gets the text and the images. */
export function startComposer({ maySend, send, editLast }) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    await attaching;
    if (!(await maySend()) || conversation.running || isEmpty()) return;
    const [text, images] = [field.value, imagesOf(conversation)];
    conversation.keepDraft("text", null);
    conversation.keepDraft("images", null);
    withdraw("images");
    showDraft(conversation);
    send(text, images);
  });
  field.addEventListener("input", () => {
    conversation.keepDraft("text", field.value || null);
    fit(field);
    refreshComposer();
  });
  field.addEventListener("keydown", (event) => {
    if (isSendKey(event)) form.requestSubmit();
    else if (event.key === "ArrowUp" && !field.value) editLast();
    else return;
    event.preventDefault();
  });
  addEventListener("resize", () => fit(field));
  byId("stop").addEventListener("click", () => conversation.stop());
  takeFiles();
}

function takeFiles() {
  byId("attach").addEventListener("click", () => files.click());
  files.addEventListener("change", () => {
    attach(files.files);
    files.value = ""; // so that the same file can be chosen again
  });
  addEventListener("paste", (event) => attach(event.clipboardData.files));
  addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    form.classList.add("dropping");
  });
  addEventListener("dragleave", () => form.classList.remove("dropping"));
  addEventListener("drop", (event) => {
    form.classList.remove("dropping");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach(event.dataTransfer.files);
  });
}

function attach([...given]) {
  if (!given.length) return;
  const owner = conversation;
  attaching = attaching.then(async () => {
    const results = await Promise.allSettled(given.map(readImage));
    owner.keepDraft("images", [...imagesOf(owner), ...results.flatMap(({ value }) => value ?? [])]);
    const problems = results.flatMap(({ reason }) => reason?.message ?? []);
    if (problems.length) warn("images", problems.join(" "));
    else withdraw("images");
    showImages();
    focusComposer();
  });
}

function showImages() {
  const images = imagesOf(conversation);
  const remove = (index) => {
    conversation.keepDraft(
      "images",
      images.filter((_, at) => at !== index),
    );
    showImages();
    focusComposer();
  };
  byId("attached").replaceChildren(...thumbnails(images, remove));
  refreshComposer();
}

const isEmpty = () => !field.value.trim() && !imagesOf(conversation).length;
