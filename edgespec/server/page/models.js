// The picker, which offers the models that can chat.

import { listModels } from "./api.js";
import { byId, element } from "./dom.js";
import { warn, withdraw } from "./notices.js";
import { preferences } from "./storage.js";

const NONE = "This server has no model that can chat. Fetch one, as with `edgespec pull smollm2:1.7b`.";

const picker = byId("model");
let models = [];

const sees = (model) => model.architecture.input_modalities.includes("image");

/** Empty if there is none. */
export const pickedModel = () => picker.value;

export async function refreshModels() {
  const remedy = { label: "Try again", action: refreshModels };
  try {
    // One whose file cannot be read has no purpose. It stays, and says what is wrong when it is asked.
    const listed = (await listModels()).filter(({ purpose }) => (purpose ?? "generation") === "generation");
    const isSame = String(listed.map(({ id }) => id)) === String(models.map(({ id }) => id));
    models = listed;
    if (!isSame) {
      picker.replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
      picker.dispatchEvent(new Event("listed"));
    }
    if (models.length) withdraw("models");
    else warn("models", NONE, remedy);
  } catch (error) {
    warn("models", error.message, remedy);
  }
  picker.hidden = !models.length;
}

/** Picks that model if it is offered, or else the one that was last picked, or the first. */
export function pickModel(name) {
  picker.value = [name, preferences.model].find((one) => models.some(({ id }) => id === one)) ?? models[0]?.id;
}

/** Says so, if images are attached for a model that cannot see. */
export function checkSight(hasImages) {
  const picked = models.find(({ id }) => id === picker.value);
  if (!hasImages || !picked || sees(picked)) return withdraw("sight");
  const others = models.filter(sees).map(({ id }) => id);
  const remedy = others.length ? `Pick ${others.slice(0, 3).join(" or ")}.` : "Nor can any other model of this server.";
  warn("sight", `${picked.id} cannot see images. ${remedy}`);
}
