// A conversation is a tree of messages. An edit or a retry adds a version beside the old one, so nothing is lost.
//
// A message has a `role`, its `content`, and the id of its `parent`. A user's has `images`, as data URLs. reply.js says
// what a model's has.

import * as storage from "./storage.js";

const TITLE_LENGTH = 80;
const NEW = "new"; // what the drafts of a conversation without messages are kept under

/** Not crypto.randomUUID, which a page on plain HTTP lacks. */
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

const byAge = (a, b) => a.created - b.created;

/** Has the event "change", with a conversation's id as its `detail`, whenever one is saved or deleted. */
export const saved = new EventTarget();

const tell = (id) => saved.dispatchEvent(new CustomEvent("change", { detail: id }));

/** Has the events "change", for its messages or settings, and "progress", for the reply that is being written. */
export class Conversation extends EventTarget {
  /** While a reply is being written: its `message`, its `controller`, and any `wait` for the first token. */
  running = null;
  drafts = new Map();
  #messages = new Map();
  #isDeleted = false;

  /** `chat` is its record in the storage. */
  constructor(chat) {
    super();
    this.chat = chat;
  }

  static async begin() {
    const { model = "", settings = {} } = storage.preferences;
    return new Conversation({ id: newId(), title: "", model, settings, last: null }).#open();
  }

  /** Gives null if there is no such conversation. */
  static async open(id) {
    const chat = await storage.get("chats", id);
    return chat ? new Conversation(chat).#open() : null;
  }

  async #open() {
    const drafts = await storage.getAll("drafts", storage.within(this.#draftsKey));
    this.drafts = new Map(drafts.map(({ name, value }) => [name, value]));
    await this.load();
    return this;
  }

  /** Takes in the messages that the storage has, to which another tab may have added. */
  async load() {
    const stored = (await storage.getAll("messages", storage.within(this.chat.id))).sort(byAge);
    stored.forEach((message, index) => {
      // A full disk may have refused its parent. What came before must still be shown.
      if (message.parent && !this.#messages.has(message.parent)) message.parent = stored[index - 1]?.id ?? null;
      if (message.id === this.running?.message.id) return;
      this.#messages.set(message.id, Object.assign(this.#messages.get(message.id) ?? {}, message));
    });
    this.chat.last = this.#newestBelow(this.#messages.has(this.chat.last) ? this.chat.last : null);
    this.notify("change");
  }

  get isNew() {
    return !this.chat.title;
  }

  /** The messages that are shown, from the first. */
  get path() {
    const path = [];
    for (let at = this.#messages.get(this.chat.last); at; at = this.#messages.get(at.parent)) path.push(at);
    return path.reverse();
  }

  /** Those with the same parent, from the oldest. */
  versionsOf(message) {
    return this.#childrenOf(message.parent);
  }

  add(fields, parent = this.chat.last) {
    // Always the latest, even if the clock has gone back.
    const created = Math.max(Date.now(), ...[...this.#messages.values()].map((one) => one.created + 1));
    const message = { ...fields, chat: this.chat.id, id: newId(), parent, created };
    this.#messages.set(message.id, message);
    this.saveMessage(message);
    const title = this.chat.title || message.content.trim().slice(0, TITLE_LENGTH).replace(/\s+/g, " ") || "An image";
    this.update({ title, last: message.id, updated: message.created });
    return message;
  }

  /** Takes out a reply that has no text and nothing after it. */
  discardIfEmpty(message) {
    if (message.content || message.reasoning || this.#childrenOf(message.id).length) return;
    this.#messages.delete(message.id);
    storage.remove("messages", [message.chat, message.id]);
  }

  showVersion(message) {
    this.update({ last: this.#newestBelow(message.id) });
  }

  update(fields = {}) {
    Object.assign(this.chat, fields);
    if (!this.isNew && !this.#isDeleted) storage.put("chats", this.chat).then(() => tell(this.chat.id));
    this.notify("change");
  }

  saveMessage(message) {
    if (!this.#isDeleted) storage.put("messages", message);
  }

  /** `name` is "text", "images", or the id of a message that is being edited. Null forgets it. */
  keepDraft(name, value) {
    if (value === null) {
      this.drafts.delete(name);
      storage.remove("drafts", [this.#draftsKey, name]);
    } else {
      this.drafts.set(name, value);
      storage.put("drafts", { chat: this.#draftsKey, name, value });
    }
  }

  stop() {
    this.running?.controller.abort();
  }

  /** Nothing of it is saved from now on. */
  forget() {
    this.#isDeleted = true;
    this.stop();
  }

  async delete() {
    this.forget();
    const { id } = this.chat;
    const parts = ["messages", "drafts"].map((name) => storage.remove(name, storage.within(id)));
    await Promise.all([...parts, storage.remove("chats", id)]);
    tell(id);
  }

  notify(kind) {
    this.dispatchEvent(new Event(kind));
  }

  get #draftsKey() {
    return this.isNew ? NEW : this.chat.id;
  }

  #childrenOf(id) {
    return [...this.#messages.values()].filter(({ parent }) => parent === id).sort(byAge);
  }

  #newestBelow(id) {
    for (let child; (child = this.#childrenOf(id).at(-1));) id = child.id;
    return id;
  }
}
