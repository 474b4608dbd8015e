// Calls the server. The addresses are relative, so that a proxy may put it below a path.

import { askForKey, authorization } from "./key.js";

const UNREACHABLE = "The server does not answer. See whether `edgespec serve` is still running.";
const BROKEN = "The connection to the server broke before the reply was complete.";

/** Throws an Error whose message is for the user. */
async function call(path, options = {}) {
  for (;;) {
    const headers = { ...options.headers, ...authorization() };
    const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
      throw new Error(UNREACHABLE);
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null); // a proxy's own errors are no JSON
      throw new Error(body?.error?.message ?? `The server answered with the status ${response.status}.`);
    }
    if (!(await askForKey())) throw new Error("This server needs its key.");
  }
}

export async function listModels() {
  return (await (await call("v1/models")).json()).data;
}

/** The models that are loaded or loading. It never asks for the key, and gives none after a failure. */
export async function listRunning() {
  try {
    return (await (await fetch("running", { headers: authorization(), cache: "no-store" })).json()).models ?? [];
  } catch {
    return [];
  }
}

/** Yields the chunks of a chat completion. */
export async function* streamChat(request, signal) {
  const body = { ...request, stream: true, return_progress: true, return_sources: true, timings_per_token: true };
  const headers = { "content-type": "application/json" };
  const response = await call("v1/chat/completions", { method: "POST", headers, body: JSON.stringify(body), signal });
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data: ")) continue;
    if (line === "data: [DONE]") return;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error(BROKEN);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}
