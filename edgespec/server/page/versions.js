// The arrows between the versions of a message that was edited or retried.

import { element, iconButton } from "./dom.js";

export class Versions {
  #count = element("span");
  #before = iconButton("left", "Previous version", () => this.#step(-1));
  #after = iconButton("right", "Next version", () => this.#step(1));
  element = element("span", { class: "versions" }, this.#before, this.#count, this.#after);

  /** `show` gets the version that was asked for. */
  constructor(conversation, message, show) {
    Object.assign(this, { conversation, message, show });
  }

  update() {
    const versions = this.conversation.versionsOf(this.message);
    const [index, isBusy] = [versions.indexOf(this.message), Boolean(this.conversation.running)];
    this.element.hidden = versions.length < 2;
    this.#count.textContent = `${index + 1}/${versions.length}`;
    this.#before.disabled = isBusy || index === 0;
    this.#after.disabled = isBusy || index === versions.length - 1;
  }

  #step(by) {
    const versions = this.conversation.versionsOf(this.message);
    this.show(versions[versions.indexOf(this.message) + by]);
  }
}
