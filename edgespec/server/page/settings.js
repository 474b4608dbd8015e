// The dialog for the system prompt and sampling. Its fields have the names of the request's.

import { byId } from "./dom.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");

/** Settings are the texts of the fields that are not empty. */
export function samplingOf({ system, think, ...numbers }) {
  const sampling = Object.fromEntries(Object.entries(numbers).map(([name, text]) => [name, Number(text)]));
  return think ? { ...sampling, think: think === "true" } : sampling;
}

/** `onChange` gets the settings at each keystroke, so that a reload loses none. */
export function editSettings(settings, onChange) {
  for (const field of form.querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  form.oninput = () => onChange(Object.fromEntries([...new FormData(form)].filter(([, text]) => text)));
  form.onreset = () => onChange({});
  dialog.showModal();
}

dialog.addEventListener("cancel", (event) => {
  if (!form.reportValidity()) event.preventDefault();
});
