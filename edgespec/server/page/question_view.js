// A user's message, as it was typed, and its editor.

import { copyButton } from "./clipboard.js";
import { element, fit, iconButton, isSendKey } from "./dom.js";
import { thumbnails } from "./images.js";
import { Versions } from "./versions.js";

export class QuestionView {
  #edit = iconButton("edit", "Edit", () => this.edit());
  #editor = null;
  #field = null;

  /** `actions` has `resend`, which gets the message with its new text and images, and `showVersion`. */
  constructor(conversation, message, actions) {
    Object.assign(this, { conversation, message, actions });
    this.versions = new Versions(conversation, message, actions.showVersion);
    this.text = element("p", { class: "bubble verbatim", dir: "auto" }, message.content);
    this.footer = element(
      "footer",
      {},
      this.versions.element,
      copyButton("Copy", () => message.content),
      this.#edit,
    );
    this.images = element("ul", { class: "images" }, ...thumbnails(message.images));
    const heading = element("h2", { class: "unseen" }, "You");
    this.element = element("article", { class: "question" }, heading, this.images, this.text, this.footer);
    if (conversation.drafts.has(message.id)) this.#openEditor();
  }

  update() {
    const isBusy = Boolean(this.conversation.running);
    this.versions.update();
    this.#edit.disabled = isBusy;
    this.images.hidden = this.text.hidden = this.footer.hidden = Boolean(this.#editor);
    if (!this.#editor) return;
    this.#editor.querySelector(".primary").disabled = isBusy;
    fit(this.#field);
  }

  edit() {
    if (!this.#editor) this.#openEditor();
    this.update();
    this.#field.focus();
  }

  #openEditor() {
    const { conversation, message } = this;
    const [images, list] = [[...message.images], element("ul", { class: "images" })];
    const remove = (index) => {
      images.splice(index, 1);
      list.replaceChildren(...thumbnails(images, remove));
      field.focus();
    };
    list.append(...thumbnails(images, remove));
    const oninput = () => {
      conversation.keepDraft(message.id, field.value);
      fit(field);
    };
    const onkeydown = (event) => {
      if (isSendKey(event)) this.#editor.requestSubmit();
      else if (event.key === "Escape" && !event.isComposing) this.#closeEditor();
      else return;
      event.preventDefault();
    };
    const onsubmit = async (event) => {
      event.preventDefault();
      const isEmpty = !field.value.trim() && !images.length;
      if (!isEmpty && (await this.actions.resend(message, field.value, images)))
        conversation.keepDraft(message.id, null);
    };
    const field = element("textarea", { rows: 1, dir: "auto", "aria-label": "Edited message", oninput, onkeydown });
    field.value = conversation.drafts.get(message.id) ?? message.content;
    const cancel = element("button", { type: "button", onclick: () => this.#closeEditor() }, "Cancel");
    const buttons = element("div", { class: "buttons" }, cancel, element("button", { class: "primary" }, "Send again"));
    this.#field = field;
    this.#editor = this.element.appendChild(element("form", { class: "editor", onsubmit }, list, field, buttons));
  }

  #closeEditor() {
    this.conversation.keepDraft(this.message.id, null);
    this.#editor.remove();
    this.#editor = null;
    this.update();
    this.#edit.focus();
  }
}
