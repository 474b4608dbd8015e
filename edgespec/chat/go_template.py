"""Translates a template from the language of Go's text/template into Jinja, so that it runs in the same sandbox.

    {{ range $i, $m := .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ end }}{{ end }}

Go's blocks assign to the variables around them, and Jinja's loops cannot. So each variable, and each meaning of the
dot, becomes a numbered attribute of one namespace, `go`.
"""

import ast
import itertools
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

LITERAL = r'"(?:\\.|[^"\\\n])*"|`[^`]*`'
ACTION = re.compile(rf"{{{{(-\s)?(/\*.*?\*/|(?:{LITERAL}|[^\"`])*?)(\s-)?}}}}", re.DOTALL)
WORD = re.compile(rf"{LITERAL}|\)[.\w]*|:=|[$.\w-]+|\S")
VERB, VERBS = re.compile(r"%(\*?)(.)"), {"s": "print", "v": "print", "d": "print", "q": "json"}  # of printf
SPACE = " \t\r\n"
CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
# Go's `print`, except that what is not a text is written as JSON.
PRELUDE = (
    "{% set go = namespace() %}{% macro printed() %}{% for value in varargs %}"
    "{{ ' ' if not loop.first and value is not string and loop.previtem is not string }}"
    "{{ value if value is string else value|tojson(separators=(',', ':')) }}{% endfor %}{% endmacro %}"
)
# Each takes the Jinja of its arguments.
FUNCTIONS: dict[str, Callable[..., str]] = {
    "ne": "{} != {}".format,
    "lt": "{} < {}".format,
    "le": "{} <= {}".format,
    "gt": "{} > {}".format,
    "ge": "{} >= {}".format,
    "eq": lambda value, *others: f"{value} in [{', '.join(others)}]",
    "and": lambda *values: " and ".join(values),
    "or": lambda *values: " or ".join(values),
    "not": "not {}".format,
    "len": "{}|length".format,
    "index": lambda value, *keys: value + "".join(f"[{key}]" for key in keys),
    "slice": lambda value, *ends: f"{value}[{':'.join([*ends, '', ''][:2])}]",
    "print": lambda *values: f"printed({', '.join(values)})",
    "printf": lambda form, *values: formatted(json.loads(form), iter(values)),
    "json": "{}|tojson(separators=(',', ':'))".format,
    "currentDate": lambda *_: "strftime_now('%Y-%m-%d')",
}


class UntranslatableError(Exception):
    """Its argument is the part of the template that is the cause."""


@dataclass
class Block:
    closing: str
    variables: dict[str, str] = field(default_factory=dict)  # that it declares, the dot among them
    before_else: str = ""


@dataclass(frozen=True)
class Translation:
    """Both texts expect PRELUDE before them, and the template's data in `root`."""

    whole: str
    opening: str  # the template, cut after the action that first uses `cut_at`; empty if none does
    used: set[str]  # fields


def translate(source: str, fields: Mapping[str, str], cut_at: str) -> Translation:
    """`fields` gives the key for each field that the template may use, and `cut_at` is one of them."""
    translator, opening = Translator(fields), ""
    for text, action in pieces_of(source):
        translator.parts.append("{{ " + quoted(text) + " }}" if text else "")
        try:
            translator.add(deque(WORD.findall(action)))
        except (IndexError, KeyError, TypeError, ValueError, SyntaxError, StopIteration, RecursionError) as error:
            raise UntranslatableError("{{ " + action.strip() + " }}") from error
        if not opening and cut_at in translator.used:
            opening = "".join([*translator.parts, *(block.closing for block in reversed(translator.blocks))])
    if len(translator.blocks) > 1:
        raise UntranslatableError("a block without {{ end }}")
    return Translation("".join(translator.parts), opening, translator.used)


def pieces_of(source: str) -> Iterator[tuple[str, str]]:
    """Each text with the action that follows it, which is empty for a comment and at the end."""
    position, trimmed = 0, ""
    while (start := source.find("{{", position)) >= 0:
        if not (match := ACTION.match(source, start)):
            raise UntranslatableError("an action without }}")
        text = source[position:start].lstrip(trimmed).rstrip(SPACE if match[1] else "")
        yield text, "" if match[2].startswith("/*") else match[2]
        position, trimmed = match.end(), SPACE if match[3] else ""
    yield source[position:].lstrip(trimmed), ""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def formatted(form: str, values: Iterator[str]) -> str:
    arguments = []
    for star, verb in VERB.findall(form):
        arguments += [next(values)] if star else []  # the width
        arguments += [FUNCTIONS[VERBS[verb]](next(values))] if verb != "%" else []
    form = VERB.sub(lambda match: "%%" if match[2] == "%" else f"%{match[1]}s", form)
    return f"{quoted(form)}|format({', '.join(arguments)})"


class Translator:
    """Takes one action after the other. Its methods consume the words that they translate."""

    def __init__(self, fields: Mapping[str, str]) -> None:
        self.parts: list[str] = []
        self.blocks = [Block("", {"$": "root", ".": "root"})]
        self.used: set[str] = set()
        self._fields, self._numbers = fields, itertools.count()

    def add(self, words: deque[str]) -> None:
        match words and words[0]:
            case "if" | "with" | "range":
                self._open(words)
            case "else":
                self._turn_to_else(words)
            case "end" if len(self.blocks) > 1:
                words.popleft()
                self.parts.append(self.blocks.pop().closing)
            case "break" | "continue":
                self.parts.append(f"{{% {words.popleft()} %}}")
            case str():
                names, sign = self._targets(words)
                value = self._pipeline(words)
                self._assign(names, sign, [value])
                self.parts.append("" if names else f"{{{{ printed({value}) }}}}")
        if words:
            raise ValueError(words[0])

    def _open(self, words: deque[str], closing: str = "", variables: Mapping[str, str] | None = None) -> None:
        keyword, (names, sign) = words.popleft(), self._targets(words)
        self.blocks.append(block := Block("{% endif %}" + closing, dict(variables or {})))
        value = self._stored(self._pipeline(words))
        self.parts.append(f"{{% if {value} %}}")
        if keyword == "range":
            self.parts.append(f"{{% for key in ({value} if {value} is mapping else range({value}|length)) %}}")
            block.before_else, block.closing = "{% endfor %}", "{% endfor %}" + block.closing
            value = self._stored(f"{value}[key]")
        self._assign(names, sign, ["key", value][-len(names) :])
        if keyword != "if":
            block.variables["."] = value

    def _turn_to_else(self, words: deque[str]) -> None:
        words.popleft()
        if len(self.blocks) == 1:
            raise ValueError("else")
        block = self.blocks.pop()
        block.variables.pop(".", None)
        self.parts.append(block.before_else + "{% else %}")
        closing = block.closing.removeprefix(block.before_else)
        if words and words[0] in ("if", "with"):
            self._open(words, closing, block.variables)
        else:
            self.blocks.append(Block(closing, block.variables))

    def _targets(self, words: deque[str]) -> tuple[list[str], str]:
        """The variables before := or =, and which of the two it is."""
        for count in (1, 3):
            if len(words) > count and words[count] in (":=", "="):
                return [words.popleft() for _ in range(count)][::2], words.popleft()
        return [], ""

    def _assign(self, names: list[str], sign: str, values: list[str]) -> None:
        for name, value in zip(names, values, strict=False):
            if sign == ":=":
                self.blocks[-1].variables[name] = self._stored(value)
            else:
                self.parts.append(f"{{% set {self._variable(name)} = {value} %}}")

    def _stored(self, value: str) -> str:
        name = f"go.v{next(self._numbers)}"
        self.parts.append(f"{{% set {name} = {value} %}}")
        return name

    def _variable(self, name: str) -> str:
        return next(block.variables[name] for block in reversed(self.blocks) if name in block.variables)

    def _pipeline(self, words: deque[str], piped: tuple[str, ...] = ()) -> str:
        function, operands = FUNCTIONS[words.popleft()] if words[0] in FUNCTIONS else None, []
        while words and words[0][0] not in "|)":
            operands.append(self._operand(words))
        (value,) = [f"({function(*operands, *piped)})"] if function else [*operands, *piped]
        if words and words[0] == "|":
            words.popleft()
            return self._pipeline(words, (value,))
        return value

    def _operand(self, words: deque[str]) -> str:
        if words[0] in FUNCTIONS:
            return self._pipeline(deque([words.popleft()]))
        if (word := words.popleft()) == "(":
            value, word = self._pipeline(words), words.popleft()
        elif word[0] in "$.":
            value = self._variable(word.partition(".")[0] or ".")
        elif word[0] in '"`':
            return quoted(word[1:-1].replace("\r", "") if word[0] == "`" else ast.literal_eval(word))
        else:
            return CONSTANTS.get(word) or f"({int(word)})"
        for name in filter(None, word.split(".")[1:]):
            value = f"({value}[{quoted(self._fields[name])}]|default(''))"
            self.used.add(name)
        return value
