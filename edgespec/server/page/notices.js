// What the page has to say outside a conversation.

import { byId, element, iconButton } from "./dom.js";

const shown = new Map(); // by their topics

/** Shows a problem above the composer, in place of any on its topic. `remedy` has a button's `label` and `action`. */
export function warn(topic, text, remedy = null) {
  if (shown.get(topic)?.firstChild.textContent === text) return;
  withdraw(topic);
  const notice = element("div", { class: "error", role: "alert" }, element("p", {}, text));
  if (remedy) notice.append(element("button", { onclick: remedy.action }, remedy.label));
  notice.append(iconButton("close", "Dismiss", () => withdraw(topic)));
  shown.set(topic, byId("notices").appendChild(notice));
}

export function withdraw(topic) {
  shown.get(topic)?.remove();
  shown.delete(topic);
}

/** For screen readers alone. */
export function announce(text) {
  byId("announcer").replaceChildren(element("p", {}, text));
}
