// Ollama's client for JavaScript.
import { Ollama } from "ollama";

const { OLLAMA_HOST, CHAT, AGENT, VISION, EMBEDDER, PICTURE } = process.env;
const ollama = new Ollama({ host: OLLAMA_HOST });
const options = { temperature: 0, num_predict: 100 };
const ask = { model: CHAT, messages: [{ role: "user", content: "What is the capital of France?" }], options };

function check(job, isRight, got) {
  if (!isRight) throw new Error(`FAILED ${job}: ${JSON.stringify(got)}`);
  console.log(`ok ${job}: ${JSON.stringify(got).slice(0, 100)}`);
}

async function all(stream) {
  const parts = [];
  for await (const part of await stream) parts.push(part);
  return parts;
}

const { version } = await ollama.version();
check("version", /^\d+\.\d+\.\d+$/.test(version), version);
const names = (await ollama.list()).models.map((model) => model.name);
check("list", names.includes(CHAT), names);
const steps = await all(ollama.pull({ model: CHAT, stream: true }));
check("pull", steps.at(-1).status === "success", steps);
const { capabilities } = await ollama.show({ model: VISION });
check("show", capabilities.includes("vision"), capabilities);
const text = (await ollama.chat(ask)).message.content;
check("chat", text.includes("Paris"), text);
const pieces = (await all(ollama.chat({ ...ask, stream: true }))).map((part) => part.message.content);
check("stream", pieces.join("") === text, pieces);
const format = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };
const { response } = await ollama.generate({ model: CHAT, prompt: ask.messages[0].content, format, options });
check("format", JSON.parse(response).city === "Paris", response);

const endless = { model: CHAT, prompt: "1, 2, 3, 4, 5, 6,", raw: true, stream: true, options: { temperature: 0 } };
try {
  for await (const _ of await ollama.generate(endless)) ollama.abort();
  check("abort", false, "it ended by itself");
} catch (error) {
  check("abort", error.name === "AbortError", error.message);
}

const tools = [{ type: "function", function: { name: "get_weather", description: "The weather", parameters: format } }];
const messages = [{ role: "user", content: "What is the weather in Oslo? Use the tool." }];
const agent = { model: AGENT, messages, tools, think: false, options };
const calls = (await all(ollama.chat({ ...agent, stream: true }))).flatMap((part) => part.message.tool_calls ?? []);
check("call", calls[0]?.function.arguments.city === "Oslo", calls);
messages.push({ role: "assistant", tool_calls: calls }, { role: "tool", content: "17 degrees", tool_name: "get_weather" });
const result = (await ollama.chat(agent)).message.content;
check("result", result.includes("17"), result);

const seen = await ollama.generate({ model: VISION, prompt: "What colour is this?", images: [PICTURE], options });
check("image", /red/i.test(seen.response), seen.response);
const { embeddings } = await ollama.embed({ model: EMBEDDER, input: ["Rain", "Sun"] });
check("embed", embeddings.length === 2 && embeddings[0][0] !== embeddings[1][0], embeddings[0].length);
await ollama.generate({ model: VISION, keep_alive: 0 });
const loaded = (await ollama.ps()).models.map((model) => model.name);
check("unload and ps", loaded.includes(EMBEDDER) && !loaded.includes(VISION), loaded);
