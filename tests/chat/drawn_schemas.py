"""Draws JSON schemas with values that are valid for them, and spells a value in any of the ways that a model may."""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple

from edgespec.chat.calls.notation import ITEM, TYPE, TYPE_NAMES

CHARACTERS = "aZ09 _-/\\\"'<>&{}[],:=\n\t\r\x00\x1f\x7füß\u2028語\uf8ff\ufa19\uffff😀\U0010ffff"
# Each can be written between the tags of every format. Those of JSON, which has escapes, may be any text.
KEYS = ["a", "ab", "type", "First Name", "a/b", "größe", "語😀", "og:title", "12:30", "x.y-z", "$ref", "it's", "1"]
PATTERNS = {
    r"^[A-Z]{2}-[0-9]+$": ["AB-0", "ZZ-1234"],
    r"^[^/\\]+$": ['ü"😀', "a\nb"],
    r"ü|^/x": ["München", "/xyz"],
    r"^[\u4e00-\u9fff😀-🙏]{1,3}$": ["語", "🙏語😀"],
}
FORMATS = {
    "date": ["2024-02-29", "1999-12-31"],
    "date-time": ["2020-01-31T23:59:60.5+05:30"],
    "uri": ["https://example.com/a/b?c=%20#d", "urn:a:b"],
    "email": ["o'neil+x@example.com"],
}
INTEGERS = [0, 1, -1, 7, 100, -999, 2**53 + 1, -(2**63), 2**63 - 1, 2**64 - 1, 2**256 - 1]
REALS = [0.0, 0.5, -0.25, 1e-05, 1.5e-300, 3.141592653589793, -12345.678, 1e22, 1.7976931348623157e308]


class Drawn(NamedTuple):
    schema: dict
    value: Callable[[], object]  # draws one


class Drawer:
    def __init__(self, rng):
        self.rng, self.definitions = rng, {}

    def arguments(self):
        """An object, or a union of two that give one key different types."""
        self.definitions = {}
        drawn = self.tagged_union(2) if self.rng.random() < 0.3 else self.object(2)
        return Drawn(drawn.schema | {"$defs": self.definitions}, drawn.value)

    def any(self, depth):
        kinds = [self.string, self.string, self.integer, self.real, self.multiple, self.listed, self.boolean]
        kinds += [self.array, self.object, self.map, self.optional, self.tree, self.tagged_union] * (depth > 0)
        return self.rng.choice(kinds)(depth - 1)

    def text(self, least=0, most=6):
        return "".join(self.rng.choices(CHARACTERS, k=self.rng.randint(least, most)))

    def string(self, _):
        rng, least = self.rng, self.rng.randint(0, 3)
        pattern, format = rng.choice(list(PATTERNS)), rng.choice(list(FORMATS))
        schema, value = rng.choice(
            [
                ({}, self.text),
                ({}, lambda: rng.choice(["30", "true", "null", "[1]", '"a"', " "])),
                ({"minLength": least, "maxLength": least + 1}, lambda: self.text(least, least + 1)),
                ({"pattern": pattern, "maxLength": 7}, lambda: rng.choice(PATTERNS[pattern])),
                ({"format": format}, lambda: rng.choice(FORMATS[format])),
            ]
        )
        return Drawn({"type": "string"} | schema, value)

    def integer(self, _):
        low, high = sorted(self.rng.sample(INTEGERS, 2))
        ends = (
            [{}, {"minimum": low}, {"exclusiveMinimum": low - 1}],
            [{}, {"maximum": high}, {"exclusiveMaximum": high + 1}],
        )
        schema = {"type": "integer"} | self.rng.choice(ends[0]) | self.rng.choice(ends[1])
        return Drawn(schema, lambda: self.rng.choice([low, high, self.rng.randint(low, high)]))

    def real(self, _):
        numbers = sorted(REALS + INTEGERS[:7])
        low, high = sorted(self.rng.sample(range(1, len(numbers)), 2))
        schema = self.rng.choice(
            [{}, {"minimum": numbers[low]}, {"exclusiveMinimum": numbers[low] - 1}][
                : 3 if abs(numbers[low]) < 1e15 else 2
            ]
        )
        schema |= self.rng.choice([{}, {"maximum": numbers[high]}])
        return Drawn({"type": "number"} | schema, lambda: self.rng.choice(numbers[low : high + 1]))

    def multiple(self, _):
        step = self.rng.choice([2, 3, 60, 997, 0.5, 0.01, 0.15])
        schema = {"type": "integer" if isinstance(step, int) else "number", "multipleOf": step, "minimum": -1000 * 997}
        return Drawn(schema, lambda: type(step)(Decimal(str(step)) * self.rng.randint(-1000, 10**6)))

    def listed(self, _):
        values = [f"s{self.text()}", "München", "a/b", 2**53 + 1, -0.25, True, None, ["ü", 1], {"a": 1, "b": ["x"]}]
        values = self.rng.sample(values, self.rng.randint(1, 4))
        return Drawn({"enum": values} if values[1:] else {"const": values[0]}, lambda: self.rng.choice(values))

    def boolean(self, _):
        return Drawn({"type": "boolean"}, lambda: self.rng.random() < 0.5)

    def array(self, depth):
        first, rest = [self.any(depth) for _ in range(self.rng.choice([0, 0, 2]))], self.any(depth)
        least, most = self.rng.randint(0, 1), self.rng.randint(1, 4)
        schema = {"type": "array", "items": rest.schema, "minItems": least} | self.rng.choice([{}, {"maxItems": most}])
        schema |= {"prefixItems": [item.schema for item in first]} if first else {}
        return Drawn(schema, lambda: [item.value() for item in (first + [rest] * 4)[: self.rng.randint(least, most)]])

    def object(self, depth):
        rng = self.rng
        keys = rng.sample(KEYS, rng.randint(1, 5) + 1)
        properties, extra = {key: self.any(depth) for key in keys[1:]}, self.any(0) if rng.random() < 0.3 else None
        required = [key for key in properties if rng.random() < 0.4]
        schema = {
            "type": "object",
            "properties": {key: p.schema for key, p in properties.items()},
            "required": required,
        }
        schema |= {"additionalProperties": extra.schema} if extra else {}
        least, most = 0, len(keys)
        if rng.random() < 0.3:
            least, most = rng.randint(0, 1), max(1, len(required) + rng.randint(0, 1))
            schema |= {"minProperties": least, "maxProperties": most}

        def value():
            offered = properties | ({keys[0]: extra} if extra else {})
            optional = [key for key in offered if key not in required]
            count = rng.randint(max(0, least - len(required)), min(len(optional), most - len(required)))
            chosen = required + rng.sample(optional, count)
            return {key: drawn.value() for key, drawn in offered.items() if key in chosen}

        return Drawn(schema, value)

    def map(self, depth):
        inner, odd = self.any(depth), self.any(0)
        schema = {"type": "object", "additionalProperties": inner.schema, "patternProperties": {"^a": odd.schema}}
        return Drawn(schema, lambda: {k: (odd if k[0] == "a" else inner).value() for k in self.rng.sample(KEYS, 3)})

    def optional(self, depth):
        """Where only the schema shows a type, "null" is null. So no string here looks like another value."""
        inner = self.rng.choice([self.integer, self.array, self.object])(depth)
        choices = [inner.schema, {"type": "null"}, {"type": "string"} | self.rng.choice([{}, {"minLength": 2}])]
        return Drawn({"anyOf": choices}, lambda: self.rng.choice([inner.value() or None, None, f"s{self.text(1)}"]))

    def tree(self, _):
        leaf, name = self.any(0), f"Tree{len(self.definitions)}"
        itself = {"$ref": f"#/$defs/{name}"}
        children = {"properties": {"children": {"type": "array", "items": itself}}}
        self.definitions[name] = {"allOf": [{"type": "object", "properties": {"leaf": leaf.schema}}, children]}

        def value(depth=2):
            return {"leaf": leaf.value(), "children": [value(depth - 1) for _ in range(self.rng.randint(0, depth))]}

        return Drawn(itself, value)

    def tagged_union(self, depth):
        text = Drawn({"type": "string"}, lambda: self.rng.choice(["30", "null", "s", ""]))
        branches = {
            "one": self.rng.choice([text, self.integer(0)]),
            "two": self.rng.choice([self.integer, self.array, self.object])(depth - 1),
        }
        schemas = [
            {
                "type": "object",
                "properties": {"kind": {"const": tag}, "value": drawn.schema},
                "required": ["kind", "value"],
            }
            for tag, drawn in branches.items()
        ]
        return Drawn(
            {"oneOf": schemas},
            lambda: {"kind": (tag := self.rng.choice(list(branches))), "value": branches[tag].value()},
        )


class Speller:
    """Without a notation it writes a reply: JSON in its one layout, with the keys in the order given."""

    def __init__(self, rng, notation=None):
        self.rng, self.notation = rng, notation

    def pairs(self, arguments, pairs):
        def spelled(value):
            if isinstance(value, str) and pairs.string_close:
                return pairs.write({"": value}, self.notation)
            return (
                pairs.value_open.replace(TYPE, TYPE_NAMES.get(type(value), "")) + self.value(value) + pairs.value_close
            )

        return pairs.separator.join(key + spelled(value) for key, value in self.members(arguments))

    def members(self, value):
        return self.rng.sample(list(value.items()), len(value)) if self.notation else value.items()

    def value(self, value):
        notation, rng = self.notation, self.rng
        if notation and (prefix := notation.element_prefix) and isinstance(value, dict | list):
            elements = self.members(value) if isinstance(value, dict) else [(ITEM, item) for item in value]
            return "".join(f"{prefix}<{key}>{self.value(item)}{prefix}</{key}>" for key, item in elements)
        space, edge = rng.choice([("", ""), (" ", ""), ("\n    ", "\n")]) if notation else (" ", "")
        if isinstance(value, dict):
            members = (f"{self.key(key)}:{space[-1:]}{self.value(item)}" for key, item in self.members(value))
            return "{" + edge + f",{space}".join(members) + edge * bool(value) + "}"
        if isinstance(value, list):
            return "[" + edge + f",{space}".join(map(self.value, value)) + edge * bool(value) + "]"
        if isinstance(value, str):
            return (
                notation.write(value)
                if notation and notation.delimiter + notation.element_prefix
                else self.string(value)
            )
        return repr(value) if notation and notation.is_python and rng.random() < 0.5 else json.dumps(value)

    def key(self, key):
        if self.notation and self.notation.delimiter:
            return self.rng.choice([key, key, self.notation.write(key), self.string(key)])
        return self.string(key)

    def string(self, text):
        if self.notation and self.notation.is_python and self.rng.random() < 0.5:
            return self.rng.choice([repr, ascii])(text)
        return '"' + "".join(map(self.character, text)) + '"'

    def character(self, character):
        """A letter or a digit keeps its one spelling, as in a text that the schema gives."""
        ways = [json.dumps(character, ensure_ascii=False)[1:-1]]
        if not re.fullmatch(r"[A-Za-z0-9_ .-]", character):
            units = re.findall("....", character.encode("utf-16-be").hex())
            ways += ["".join(f"\\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
        return self.rng.choice(ways + ["\\/"] * (character == "/"))
