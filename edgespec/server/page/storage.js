// Keeps things in the browser's IndexedDB. Where that fails, the page says so and goes on without it.

import { warn } from "./notices.js";

const FORMAT = 1;
// chats        a conversation's title, model, settings and last message, by its id
// messages     by [chat, id]
// drafts       what was typed or attached and not yet sent, by [chat, name]
// preferences  by name
const KEYS = { chats: "id", messages: ["chat", "id"], drafts: ["chat", "name"], preferences: "name" };

const opened = new Promise((resolve, reject) => {
  const request = indexedDB.open("edgespec", FORMAT);
  request.onupgradeneeded = () => {
    for (const [name, keyPath] of Object.entries(KEYS)) request.result.createObjectStore(name, { keyPath });
  };
  request.onsuccess = () => {
    request.result.onversionchange = () => request.result.close(); // for a later release, in another tab
    resolve(request.result);
  };
  request.onerror = () => reject(request.error);
});

/** `work` gets the store, and returns a request. Gives that request's result, or undefined after a failure. */
async function transact(name, mode, work) {
  try {
    const transaction = (await opened).transaction(name, mode);
    const request = work(transaction.objectStore(name));
    transaction.commit(); // or a page that is being closed would take it back
    return await new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => reject(transaction.error);
    });
  } catch (error) {
    const remedy = "Allow this site to store data, or delete some conversations.";
    warn(
      "storage",
      `The browser could not keep this conversation (${error?.name}), so a reload may lose it. ${remedy}`,
    );
  }
}

/** The keys of all that belongs to a conversation. An array sorts after every string. */
export const within = (chat) => IDBKeyRange.bound([chat], [chat, []]);

export const get = (name, key) => transact(name, "readonly", (store) => store.get(key));
export const getAll = async (name, keys) => (await transact(name, "readonly", (store) => store.getAll(keys))) ?? [];
export const put = (name, record) => transact(name, "readwrite", (store) => store.put(record));
export const remove = (name, keys) => transact(name, "readwrite", (store) => store.delete(keys));

export const preferences = Object.fromEntries((await getAll("preferences")).map(({ name, value }) => [name, value]));

export function prefer(name, value) {
  preferences[name] = value;
  return put("preferences", { name, value });
}
