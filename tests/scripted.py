"""A tiny model that says what a test tells it to, in a real engine and behind a real server."""

import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from helpers import OpenEngine
from servers import DIRECT
from tiny_models import CONTROLS, TOKENS, write_model

from edgespec import Sampling, Speculation
from edgespec.server.service import Service
from edgespec.server.web import app, guards, listening

TURN = "<|im_start|>assistant\n"
MARKS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
TEMPLATE = (
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ ' ' + m.name if m.name and m.role == 'user' else '' }}\n"
    "{{ '<think>\n' + m.reasoning_content + '\n</think>\n\n' if m.reasoning_content else '' }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ '\n' if m.content or not loop.first else '' }}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>\n' if opens }}"
    "{{ '' if enable_thinking else '<think>\n\n</think>\n\n' }}{% endif %}"
)
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}
TOOL = {"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": WEATHER}}

FLAT_TOOL = {"type": "function", **TOOL["function"]}
THEIR_TOOL = {"name": "weather", "description": "A forecast", "input_schema": WEATHER}
ASK = [{"role": "user", "content": "Weather?"}]
THOUGHT = "<think>\nI need a tool.\n</think>\n\n"
streamed_and_not = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])


def call(arguments='{"city": "Oslo", "days": 2}', name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def write_agent(path, **options):
    options = {"template": TEMPLATE, "context": 4096} | options
    return write_model(path, tokens=[*TOKENS, *MARKS], controls=[*CONTROLS, *MARKS], **options)


class Scripted(OpenEngine):
    """Its n-th turn in a conversation is the n-th of `turns`. A grammar can still overrule it."""

    def __init__(self, path, **loading):
        self.notices, self.turns, self.prompts = [], ["Hello."], []
        self.may_run = threading.Event()  # a test that clears it holds up every pass
        self.may_run.set()
        super().__init__(path, None, self.notices.append, **loading)
        self._run, self.models.target.run = self.models.target.run, self._run_scripted
        self._submit, self.core.submit = self.core.submit, self._submit_noted
        self._pieces = [self.vocabulary.written(token) for token in range(self.vocabulary.size)]
        self._tokens = {piece: token for token, piece in reversed(list(enumerate(self._pieces)))}
        self._longest = max(map(len, self._pieces))

    def _submit_noted(self, request):
        stream = self._submit(request)
        self.prompts.append(self._text_of(request.prompt.tokens).decode())
        return stream

    def _text_of(self, tokens):
        """SentencePiece puts a space after every control token."""
        text = b"".join([self._pieces[token] for token in tokens])
        for mark in map(str.encode, [*CONTROLS, *MARKS]):
            text = text.replace(mark + b" ", mark)
        return text

    def _run_scripted(self, feeds, cancelled=None):
        assert self.may_run.wait(60)
        logits = self._run(feeds, cancelled)
        for feed, rows in zip(feeds, logits, strict=True):
            for row in range(len(rows)):
                lost, branch = feed.way_to(row)
                rows[row, self._next(feed.slot.tokens[: len(feed.slot.tokens) - lost] + branch)] += 50
        return logits

    def _next(self, tokens):
        _, *turns = self._text_of(tokens).split(TURN.encode())
        script = self.turns[min(len(turns), len(self.turns)) - 1].encode()
        said = turns[-1] if turns else b""
        if b"</think>" in said:  # the reasoning may have been cut short
            said = said.rpartition(b"</think>")[2]
            script = b"\n\n" + script.rpartition(b"</think>")[2].lstrip(b"\n")
        rest = script[len(said) :] if script.startswith(said) else b""
        starts = (rest[:length] for length in range(min(len(rest), self._longest), 0, -1))
        return next((self._tokens[start] for start in starts if start in self._tokens), self.vocabulary.ends[-1])


@contextmanager
def serving_in_process(engine, api_key=None, client_timeout=30, beyond_loopback=False, **settings):
    settings = {"sampling": Sampling(temperature=0, max_tokens=400), "speculation": Speculation()} | settings
    service = Service(engine.core, "scripted", **settings)
    access = guards.Access(api_key, beyond_loopback=beyond_loopback)
    server = listening.Server(*app.generating(service, access, (log := []).append, 64), client_timeout)
    with listening.listen("127.0.0.1", 0) as socket, ExitStack() as stack:
        url, key = f"http://127.0.0.1:{socket.getsockname()[1]}", api_key or "-"
        (thread := threading.Thread(target=server.run, args=([socket],))).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        clients = {
            "http": httpx.Client(base_url=url, timeout=120, **DIRECT),
            "openai": openai.OpenAI(
                base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=openai.DefaultHttpxClient(**DIRECT)
            ),
            "anthropic": anthropic.Anthropic(
                base_url=url, api_key=key, max_retries=0, http_client=anthropic.DefaultHttpxClient(**DIRECT)
            ),
        }
        yield SimpleNamespace(
            engine=engine,
            url=url,
            listener=socket,
            log=log,
            **{name: stack.enter_context(client) for name, client in clients.items()},
        )


def post(server, route="/v1/chat/completions", **body):
    return server.http.post(route, json=body if "input" in body else {"messages": ASK} | body)


def chat(server, is_streamed, **request):
    request = {"model": "m", "messages": ASK} | request
    if not is_streamed:
        return server.openai.chat.completions.create(**request)
    with server.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        return stream.current_completion_snapshot


def text_of_item(item):
    return (
        item.content[0].text
        if item.type in ("message", "reasoning")
        else getattr(item, "arguments", None) or item.input
    )


def respond(server, is_streamed, **request):
    if not is_streamed:
        return server.openai.responses.create(model="m", **request)
    with server.openai.responses.stream(model="m", **request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    assert deltas == "".join(map(text_of_item, done))
    return events[-1].response


def message(server, is_streamed, **request):
    request = {"model": "m", "max_tokens": 400, "messages": ASK} | request
    if not is_streamed:
        return server.anthropic.messages.create(**request)
    with server.anthropic.messages.stream(**request) as stream:
        return stream.get_final_message()
