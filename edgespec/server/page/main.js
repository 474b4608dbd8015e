// Joins the parts of the page. The address names the conversation that is shown, after its #.

import { focusComposer, refreshComposer, showDraft, startComposer } from "./composer.js";
import { Conversation, saved } from "./conversation.js";
import { byId } from "./dom.js";
import { pickModel, pickedModel, refreshModels } from "./models.js";
import { reply } from "./reply.js";
import { editSettings } from "./settings.js";
import { isDrawerOpen, listConversations, setDrawer } from "./sidebar.js";
import { get, prefer, preferences } from "./storage.js";
import { editLast, focusVersionsOf, follow, showTranscript } from "./transcript.js";

const otherTabs = new BroadcastChannel("edgespec");
const answering = new Map(); // conversations by id. A reply goes on while another conversation is shown
let shown = null;

const actions = {
  async resend(message, content, images) {
    if (!(await maySend()) || shown.running) return false;
    answer(shown.add({ role: "user", content, images }, message.parent).id);
    return true;
  },
  async retry(message) {
    if (!(await maySend()) || shown.running) return;
    shown.discardIfEmpty(message);
    answer(message.parent);
  },
  showVersion(message) {
    shown.showVersion(message);
    focusVersionsOf(message);
  },
};

async function maySend() {
  if (!pickedModel()) await refreshModels();
  return Boolean(pickedModel());
}

function send(content, images) {
  const question = shown.add({ role: "user", content, images });
  history.replaceState(null, "", `#${shown.chat.id}`);
  answer(question.id);
}

async function answer(parent) {
  const conversation = shown;
  answering.set(conversation.chat.id, conversation);
  follow();
  focusComposer();
  await reply(conversation, pickedModel(), parent);
  answering.delete(conversation.chat.id);
}

const find = async (id) => (id === shown?.chat.id ? shown : (answering.get(id) ?? (await Conversation.open(id))));

async function showAddressed() {
  const id = location.hash.slice(1);
  const conversation = (id && (await find(id))) || (await Conversation.begin());
  if (id !== location.hash.slice(1)) return; // another was asked for meanwhile
  if (conversation.isNew) history.replaceState(null, "", location.pathname);
  shown?.removeEventListener("change", refresh);
  shown = conversation;
  shown.addEventListener("change", refresh);
  pickModel(shown.chat.model);
  showTranscript(shown, actions);
  showDraft(shown);
  refresh();
  refreshList();
  focusComposer();
}

function beginAnew() {
  if (location.hash) history.pushState(null, "", location.pathname);
  setDrawer(false);
  return showAddressed();
}

function refresh() {
  const { title, settings } = shown.chat;
  document.title = title ? `${title} · edgespec` : "edgespec";
  byId("title").textContent = title || "New chat";
  byId("open-settings").classList.toggle("marked", Object.keys(settings).length > 0);
  refreshComposer();
}

function refreshList() {
  listConversations(shown.chat.id, async (id) => {
    await (await find(id))?.delete();
    if (id === shown.chat.id) await beginAnew();
    else byId("new-chat").focus();
  });
}

saved.addEventListener("change", ({ detail: id }) => {
  refreshList();
  otherTabs.postMessage(id);
});
otherTabs.addEventListener("message", async ({ data: id }) => {
  if (!shown) return;
  refreshList();
  const own = id === shown.chat.id ? shown : answering.get(id);
  if (!own) return;
  const stored = await get("chats", id);
  if (stored) {
    own.chat.settings = stored.settings;
    return own.load();
  }
  own.forget();
  if (own === shown) beginAnew();
});

byId("guesses").checked = Boolean(preferences.guesses);
await showAddressed();
startComposer({ maySend, send, editLast });

byId("new-chat").addEventListener("click", beginAnew);
byId("model").addEventListener("listed", () => {
  pickModel(shown.chat.model);
  refreshComposer();
});
byId("model").addEventListener("change", () => {
  prefer("model", pickedModel());
  shown.update({ model: pickedModel() });
});
byId("guesses").addEventListener("change", ({ target }) => {
  prefer("guesses", target.checked);
  showTranscript(shown, actions);
});
byId("open-settings").addEventListener("click", () => {
  editSettings(shown.chat.settings, (settings) => {
    prefer("settings", settings);
    shown.update({ settings });
  });
});
addEventListener("hashchange", showAddressed);
addEventListener("focus", () => pickedModel() && refreshModels()); // one may have been pulled meanwhile
addEventListener("keydown", (event) => {
  if (event.defaultPrevented || event.isComposing || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") {
    if (isDrawerOpen()) setDrawer(false);
    else shown.stop();
  } else if ((event.ctrlKey || event.metaKey) && event.shiftKey && event.key.toLowerCase() === "o") {
    event.preventDefault();
    beginAnew();
  }
});
refreshModels();
