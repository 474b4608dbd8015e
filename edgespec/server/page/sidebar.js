// The list of conversations. On a narrow screen it is a drawer.

import { ask, byId, element, iconButton } from "./dom.js";
import { getAll } from "./storage.js";

const DAY_MS = 24 * 60 * 60 * 1000;
const AGES = [
  [0, "Today"],
  [1, "Yesterday"],
  [7, "This week"],
  [Infinity, "Earlier"],
]; // by days before today

const [list, opener] = ["chats", "open-sidebar"].map(byId);
let listed = ""; // what the list was last made from

/** `onDelete` gets the id of a conversation, once the user has confirmed. */
export async function listConversations(shownId, onDelete) {
  const chats = (await getAll("chats")).sort((a, b) => b.updated - a.updated);
  const midnight = new Date().setHours(0, 0, 0, 0);
  const ageOf = ({ updated }) => AGES.find(([days]) => updated >= midnight - days * DAY_MS)[1];
  const rows = chats.map((chat) => ({
    id: chat.id,
    title: chat.title,
    age: ageOf(chat),
    isShown: chat.id === shownId,
  }));
  if (listed === (listed = JSON.stringify(rows))) return; // and it keeps its focus
  const items = rows.flatMap(({ id, title, age, isShown }, index) => {
    const link = element("a", { href: `#${id}`, title, dir: "auto", onclick: () => setDrawer(false) }, title);
    if (isShown) link.setAttribute("aria-current", "page");
    const remove = iconButton("delete", `Delete "${title}"`, async () => {
      byId("confirm-what").textContent = title;
      if (await ask(byId("confirm"))) onDelete(id);
    });
    const heading = age === rows[index - 1]?.age ? [] : [element("li", { class: "age" }, age)];
    return [...heading, element("li", {}, link, remove)];
  });
  list.replaceChildren(...items);
}

export const isDrawerOpen = () => document.body.classList.contains("drawer-open");

export function setDrawer(isOpen) {
  if (isOpen === isDrawerOpen()) return;
  document.body.classList.toggle("drawer-open", isOpen);
  document.querySelector("main").inert = isOpen;
  opener.setAttribute("aria-expanded", isOpen);
  (isOpen ? byId("new-chat") : opener).focus();
}

opener.addEventListener("click", () => setDrawer(true));
for (const id of ["close-sidebar", "shade"]) byId(id).addEventListener("click", () => setDrawer(false));
matchMedia("(max-width: 48rem)").addEventListener("change", () => setDrawer(false)); // as in layout.css
