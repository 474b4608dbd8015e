"""Pydantic classes as schemas, functions as tools, and errors in the library's own terms."""

import asyncio
import dataclasses
import datetime
import enum
import functools
import json
import re
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from helpers import check_refusal
from scripted import Scripted, call, write_agent

import edgespec
from edgespec import ChatOptions, EdgespecError, Loading, PromptTooLongError, Sampling, SettingsError, ToolCall

GREEDY = Sampling(temperature=0, max_tokens=200)


class Unit(enum.Enum):
    CELSIUS = "C"
    KELVIN = "K"


class Place(pydantic.BaseModel):
    city: str
    founded: datetime.date | None = None


class Trip(pydantic.BaseModel):
    stops: list[Place] = pydantic.Field(min_length=1)
    days: int = pydantic.Field(le=9)

    @pydantic.field_validator("days")
    @classmethod
    def is_lucky(cls, days):
        assert days != 4, "four is unlucky"
        return days


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with Scripted(write_agent(tmp_path_factory.mktemp("model") / "agent.gguf")) as engine:
        yield engine


def test_a_class_is_the_schema_and_the_reply_has_its_object(model):
    sampling = dataclasses.replace(GREEDY, json_schema=Trip)
    model.turns = ['{"stops": [{"city": "Oslo", "founded": "1040-01-02"}], "days": 2}']
    trip = Trip(stops=[Place(city="Oslo", founded=datetime.date(1040, 1, 2))], days=2)
    assert (reply := model.chat("Plan.", sampling)).parsed == trip and json.dumps(dataclasses.asdict(reply))
    assert asyncio.run(model.achat("Plan.", sampling)).parsed == trip
    assert (
        list(stream := model.stream([{"role": "user", "content": "Plan."}], sampling)) and stream.reply.parsed == trip
    )
    as_dictionary = dataclasses.replace(GREEDY, json_schema=Trip.model_json_schema())
    assert model.chat("Plan.", as_dictionary).parsed == json.loads(model.turns[0])
    assert model.chat("Plan.", dataclasses.replace(sampling, max_tokens=5)).parsed is None

    model.turns = ['{"stops": [{"city": "Oslo"}], "days": 20}']
    assert model.chat("Plan.", sampling).parsed.days == 2  # the grammar holds it to the bound
    model.turns = ['{"stops": [{"city": "Oslo"}], "days": 4}']
    with pytest.raises(EdgespecError, match="four is unlucky"):
        model.chat("Plan.", sampling)


def test_a_class_without_a_schema_is_refused(model):
    with pytest.raises(SettingsError, match="`json_schema` is a class that has no JSON schema"):
        model.chat("Plan.", Sampling(json_schema=pydantic.create_model("Odd", action=(Callable[[], int], ...))))
    with pytest.raises(SettingsError, match="`json_schema`"):
        Sampling(json_schema=int)


def google(city: str, days: int = 1) -> str:
    """A forecast.

    Args:
        city (str): Its name, in
            English: no code.
        days: How many.

    Returns:
        city: never this.
    """


def numpy(city: "str", days: "int" = 1):
    """A forecast.

    Parameters
    ----------
    city : str
        Its name, in
        English: no code.
    days : int, optional
        How many.

    Returns
    -------
    city
        Never this.
    """


def sphinx(city: str, days: int = 1):
    """A forecast.

    :param city: Its name, in
        English: no code.
    :type city: str
    :param int days: How many.
    :returns: Never this.
    """


def annotated(
    city: Annotated[str, "Its name, in English: no code."], days: int = pydantic.Field(1, description="How many.")
):
    """A forecast."""


@pytest.mark.parametrize("function", [google, numpy, sphinx, annotated])
def test_a_function_is_described_by_its_hints_and_its_docstring(function):
    city = {"type": "string", "description": "Its name, in English: no code."}
    days = {"type": "integer", "description": "How many.", "default": 1}
    parameters = {"type": "object", "properties": {"city": city, "days": days}, "required": ["city"]}
    described = {"name": function.__name__, "description": "A forecast.", "parameters": parameters}
    assert ChatOptions(tools=[function]) == ChatOptions(tools=[described])


def test_a_model_calls_a_function_with_objects_of_its_types(model):
    def weather(place: Place, /, json: Literal["yes", "no"], *, unit: Unit = Unit.CELSIUS, **_):
        """A forecast."""
        return place, json, unit

    async def clock():
        return "noon"

    options = ChatOptions(tools=[weather, clock, {"name": "other"}])
    model.turns = [call('{"place": {"city": "Oslo"}, "json": "no", "unit": "K"}') + "\n" + call("{}", "clock")]
    first, second = model.chat("Weather?", GREEDY, options=options).tool_calls
    assert "A forecast." in model.prompts[-1]
    assert options.call(first) == (Place(city="Oslo"), "no", Unit.KELVIN)
    assert asyncio.run(dataclasses.replace(options, tool_choice="clock").call(second)) == "noon"
    assert options.call(ToolCall("1", "weather", '{"place": {"city": ""}, "json": "no"}'))[2] is Unit.CELSIUS
    with pytest.raises(EdgespecError, match=r"weather cannot take these arguments\. place: Field required"):
        options.call(ToolCall("1", "weather", '{"json": "no"}'))
    with pytest.raises(SettingsError, match="no Python function other"):
        options.call(ToolCall("1", "other", "{}"))


def test_a_function_that_cannot_be_described_is_refused():
    def odd(connection: socket.socket): ...

    def unknown(thing: "Missing"): ...  # noqa: F821

    for function in (odd, unknown, lambda: 1, functools.partial(google, "secret")):
        with pytest.raises(SettingsError, match=r"`tools\[1\]`"):
            ChatOptions(tools=[google, function])


def test_a_prompt_that_is_too_long_is_named_with_the_field(tiny, cli):
    path, long = tiny(), "word " * 100
    with edgespec.load(path, None, Loading(context_size=64)) as engine:
        for method, argument in ((engine.chat, "messages"), (engine.generate, "prompt"), (engine.score, "text")):
            with pytest.raises(PromptTooLongError, match=rf"`{argument}\[2\]`.*`Loading.context_size`") as caught:
                method(["one", "two", long, "four"])
            assert "--" not in str(caught.value) and caught.value.index == 2 and caught.value.sizes[1] == 64
        with pytest.raises(PromptTooLongError, match=r"^The prompt has"):
            engine.generate(long)
    check_refusal(cli("run", path, "-c", 64, "-p", long), 1, "raise --ctx-size.")


def test_nothing_that_the_library_runs_names_a_flag():
    package, own_commands = Path(edgespec.__file__).parent, ("--catalog", "--host and --port", "pip install")
    for folder in ("engine", "llama", "chat", "planner", "decoding", "kernels"):
        for path in (package / folder).rglob("*.py"):
            for line in path.read_text("utf-8").splitlines():
                is_message = re.match(r'[^#]*?(?<!")"(?!").*(?<![\w-])--[a-z]{2}', line) and '"""' not in line
                assert not is_message or any(words in line for words in own_commands), (path, line)
