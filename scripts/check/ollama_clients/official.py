"""Ollama's client for Python."""

import asyncio

import ollama
from jobs import AGENT, CHAT, EMBEDDER, FACTS, PICTURE, QUESTION, VISION, WEATHER, Capital, check, get_weather

ASK, OPTIONS = [{"role": "user", "content": QUESTION}], {"temperature": 0, "num_predict": 100}

check("list", CHAT in (names := [model.model for model in ollama.list().models]), names)
check("pull", (steps := [step.status for step in ollama.pull(CHAT, stream=True)])[-1] == "success", steps)
check("show", {"tools", "thinking"} <= set(can := ollama.show(AGENT).capabilities), can)
check("chat", "Paris" in (text := ollama.chat(CHAT, ASK, options=OPTIONS).message.content), text)
pieces = [piece.message.content for piece in ollama.chat(CHAT, ASK, stream=True, options=OPTIONS)]
check("stream", "".join(pieces) == text, pieces)
check(
    "async",
    (again := asyncio.run(ollama.AsyncClient().chat(CHAT, ASK, options=OPTIONS)).message.content) == text,
    again,
)
answer = ollama.chat(CHAT, ASK, format=Capital.model_json_schema(), options=OPTIONS).message.content
check("format", Capital.model_validate_json(answer).city == "Paris", answer)
first = ollama.generate(CHAT, QUESTION, options=OPTIONS)
second = ollama.generate(CHAT, "Which river runs through it?", context=first.context, options=OPTIONS)
check("generate with a context", "Seine" in second.response, second.response)
check("ps", CHAT in (names := [model.model for model in ollama.ps().models]), names)

messages = [{"role": "user", "content": WEATHER}]
messages.append(said := ollama.chat(AGENT, messages, tools=[get_weather], think=False, options=OPTIONS).message)
check("call", said.tool_calls and said.tool_calls[0].function.arguments == {"city": "Oslo"}, said.tool_calls or said)
messages.append({"role": "tool", "content": get_weather("Oslo"), "tool_name": "get_weather"})
text = ollama.chat(AGENT, messages, tools=[get_weather], think=False, options=OPTIONS).message.content
check("result", "17" in text, text)
thought = ollama.chat(AGENT, ASK, think=True, options={"num_predict": 16}).message
check("thinking", thought.thinking and "<think>" not in thought.thinking + thought.content, thought.thinking)

seen = ollama.chat(VISION, [{"role": "user", "content": "What colour is this?", "images": [PICTURE]}], options=OPTIONS)
check("image", "red" in seen.message.content.lower(), seen.message.content)
*vectors, query = ollama.embed(EMBEDDER, [*FACTS, "When is the office shut?"]).embeddings
scores = [sum(a * b for a, b in zip(vector, query, strict=True)) for vector in vectors]
check("embed", max(scores) == scores[1], scores)
check("embeddings", (size := len(ollama.embeddings(EMBEDDER, FACTS[0]).embedding)) == len(query), size)
for job, status, attempt in (
    ("unknown", 404, lambda: ollama.chat("none", ASK)),
    ("copy", 501, lambda: ollama.copy(CHAT, "b")),
):
    try:
        check(job, False, attempt())
    except ollama.ResponseError as error:
        check(job, error.status_code == status, error.error)
