// The server's key, if it has one.

import { ask, byId } from "./dom.js";
import { prefer, preferences } from "./storage.js";

let key = preferences.key ?? "";
let asking = null; // all requests that were refused wait for the same dialog

export const authorization = () => (key ? { authorization: `Bearer ${key}` } : {});

/** Says whether one was given. */
export function askForKey() {
  asking ??= showDialog().finally(() => (asking = null));
  return asking;
}

async function showDialog() {
  const fields = byId("key").querySelector("form").elements;
  byId("key-refused").hidden = !key;
  if (!(await ask(byId("key")))) return false;
  key = fields.key.value.trim();
  fields.key.value = "";
  byId("forget-key").hidden = false;
  await prefer("key", fields.remember.checked ? key : "");
  return true;
}

byId("forget-key").hidden = !key;
byId("forget-key").addEventListener("click", async () => {
  await prefer("key", "");
  location.reload();
});
