"""Writes the grammar of a reply's calls, in llguidance's dialect of Lark."""

import copy
import json
import re
from collections.abc import Callable, Mapping, Sequence

from edgespec.chat.calls.format import BARE_KEY, HOLES, CallFormat, Notation, Pairs
from edgespec.chat.tools import Tool
from edgespec.sampling import schemas
from edgespec.sampling.grammar import LENIENT, Enforced, enforceable, json_layout, regex_for_lark
from edgespec.sampling.schemas import Schema

PYTHON_CONSTANTS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
SINGLE_QUOTED = r"""/'([^'\\\x00-\x08\x0b-\x1f]|\\['"\\\/bfnrt])*'/"""
STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
MAX_ITEMS = 1000  # of an array, that are counted


def enforced(tool: Tool) -> Enforced:
    return enforceable({"type": "object"} | tool.parameters, f"schema in `{tool.place}`", tool.strict)


class CallGrammar:
    def __init__(self, specials: Mapping[str, int]) -> None:
        """llguidance knows the tokens in `specials` only by their ids."""
        self._specials, self._rules = specials, list[str]()
        self._named: dict[tuple[str, ...], str] = {}  # the rule for each value that has one

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def calls(self, format: CallFormat, tools: Sequence[Tool], several: bool) -> str:
        call = self._rule(" | ".join(self._call(format, tool.name, enforced(tool).schema) for tool in tools))
        opening = format.opening.lstrip()
        space = format.opening.removesuffix(opening)
        more = f"({self.literal(format.between)} {call})*" if several and format.between else ""
        start = f"{self.literal(space)}? " if space else ""
        return self._rule(f"{start}{self.literal(opening)} {call} {more} {self.literal(format.closing)}")

    def json(self, schema: Schema, notation: Notation) -> str:
        options = json_layout(notation.comma, notation.colon) | LENIENT
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def literal(self, text: str) -> str:
        terms = {hole: f"/{pattern}/" for hole, pattern in HOLES.items()}
        terms |= {mark: f"<[{token}]>" for mark, token in self._specials.items() if mark in text}
        parts = re.split(f"({'|'.join(map(re.escape, sorted(terms, key=len, reverse=True)))})", text)
        return " ".join(terms.get(part) or quoted(part) for part in parts if part)

    def _rule(self, body: str, prefix: str = "r") -> str:
        self._rules.append(f"{prefix}{len(self._rules)}: {body}")
        return f"{prefix}{len(self._rules) - 1}"

    def _call(self, format: CallFormat, name: str, root: Schema) -> str:
        if not (pairs := format.pairs):
            head, end = self.literal(name + format.after_name), self.literal(format.call_end)
            return f"{head} {self._value(root, root, format)} {end}"

        def pair(before: str, key: str | None, schema: object) -> str:
            return self._pair(before, key, schema, root, format, pairs)

        texts = name + format.after_name, pairs.separator, format.call_end, name + pairs.nothing
        return " | ".join(self._members(flat, format, pair, *texts) for flat in schemas.alternatives_of(root, root))

    def _members(
        self,
        flat: Schema,
        format: CallFormat,
        member: Callable[[str, str | None, object], str],
        opening: str,
        separator: str,
        closing: str,
        empty: str,
    ) -> str:
        """An object's properties, in order. `member` gets the text before a key, and None for any key."""
        properties, required = schemas.named(flat.get("properties")), schemas.listed(flat.get("required"))
        others = flat.get("additionalProperties", True)
        properties = properties | {name: others for name in required if name not in properties}
        first, rest = self.literal(empty), self.literal(closing)
        if not properties and others is not False:
            return self._rule(f"{member(opening, None, others)} ({member(separator, None, others)})* {rest} | {first}")
        for name in reversed(sorted(properties, key=str.lower) if format.sorts_keys else properties):
            may_skip = name not in required
            first = self._rule(f"{member(opening, name, properties[name])} {rest}" + f" | {first}" * may_skip)
            rest = self._rule(f"({member(separator, name, properties[name])}){'?' * may_skip} {rest}")
        return first

    def _key(self, before: str, key: str | None, after: str) -> str:
        """A key stays text, whatever it spells."""
        return f"{self.literal(before)} {f'/{BARE_KEY}/' if key is None else quoted(key)} {self.literal(after)}"

    def _pair(
        self, before: str, key: str | None, schema: object, root: Schema, format: CallFormat, pairs: Pairs
    ) -> str:
        if not pairs.string_close:
            return f"{self._key(before, key, pairs.value_open)} {self._value(schema, root, format)}"
        ways, flats = [], schemas.alternatives_of(schema, root)
        if strings := [flat for flat in flats if "string" in schemas.own_types(flat)]:
            ways.append(f"{self._key(before, key, pairs.string_open)} {self._raw(strings, pairs.string_close)}")
        # Where the tags are the same, a string that may be anything also spells the other values.
        is_covered = pairs.string_open == pairs.value_open and any(map(is_any_string, strings))
        if not is_covered and (others := [other for flat in flats if (other := without_strings(flat))]):
            values = [self._value(other, root, format) for other in others]
            values += [word for other in others for word in python_constants(other)]
            end = self.literal(pairs.value_close)
            ways.append(f"{self._key(before, key, pairs.value_open)} ({' | '.join(values)}) {end}")
        return f"({' | '.join(ways)})"

    def _raw(self, flats: Sequence[Schema], end: str) -> str:
        """A string without escapes, and the text that ends it."""
        allowed: list[str] = []
        for flat in flats:
            if values := [value for value in schemas.values_of(flat) if isinstance(value, str)]:
                allowed += map(quoted, values)
                continue
            length = f"/(?s:.){{{flat.get('minLength', 0)},{flat.get('maxLength', '')}}}/"
            allowed.append(f"({length} & /{regex_for_lark(flat['pattern'])}/)" if "pattern" in flat else length)
        # The text before the end's first special token belongs to the same word, or the string would swallow it.
        cut = min((end.index(mark) for mark in self._specials if mark in end), default=len(end))
        word = f"(({' | '.join(allowed)}) & ~(/(?s:.*)/ {quoted(end)} /(?s:.*)/)) {quoted(end[:cut]) if cut else ''}"
        return f"{self._once(('raw', word), lambda: self._rule(word, 'T'))} {self.literal(end[cut:])}"

    def _once(self, key: tuple[str, ...], body: Callable[[], str]) -> str:
        """The rule has its name before its body is made, so that a schema can refer to itself."""
        if key not in self._named:
            self._named[key] = name = f"v{len(self._named)}"
            made = body()
            self._rules.append(f"{name}: {made}")
        return self._named[key]

    def _value(self, schema: object, root: Schema, format: CallFormat) -> str:
        def body() -> str:
            if format.notation.is_json:
                return self.json(standing_alone(schema, root), format.notation)
            flats = schemas.alternatives_of(schema, root)
            return " | ".join(way for flat in flats for way in self._ways(flat, root, format))

        return self._once((repr(schema), str(id(root)), repr(format.notation)), body)

    def _ways(self, flat: Schema, root: Schema, format: CallFormat) -> list[str]:
        """For a notation that llguidance does not know."""
        notation, types = format.notation, schemas.own_types(flat)
        if values := schemas.values_of(flat):
            spellings = {*map(notation.write, values), *(map(repr, values) if notation.is_python else ())}
            spellings |= set(map(Notation().write, values)) if notation.is_python else set()
            return list(map(self.literal, sorted(spellings)))
        ways = python_constants(flat) if notation.is_python else []
        if scalars := sorted(types - {"object", "array"} - ({"string"} if notation.delimiter else set())):
            own = {key: flat[key] for key in (*schemas.BOUNDS, "multipleOf", *STRING_KEYWORDS) if key in flat}
            ways.append(self.json(own | {"type": scalars}, Notation()))
        if "string" in types and notation.delimiter:
            ways.append(f"{self.literal(notation.delimiter)} {self._raw([flat], notation.delimiter)}")
        elif "string" in types and is_any_string(flat):
            ways.append(SINGLE_QUOTED)
        if "array" in types:
            ways.append(self._array(flat, root, format))
        if "object" in types:
            ways.append(self._object(flat, root, format))
        return ways

    def _array(self, flat: Schema, root: Schema, format: CallFormat) -> str:
        comma, items = quoted(format.notation.comma), flat.get("items", True)
        if fixed := schemas.listed(flat.get("prefixItems", items)):
            return '"[" ' + f" {comma} ".join(self._value(item, root, format) for item in fixed) + ' "]"'
        item, least, most = self._value(items, root, format), flat.get("minItems", 0), flat.get("maxItems")
        if most == 0:
            return '"[" "]"'
        count = f"{max(0, min(least, MAX_ITEMS) - 1)},{'' if most is None else min(most, MAX_ITEMS) - 1}"
        more = f"({comma} {item}){{{count}}}" if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, flat: Schema, root: Schema, format: CallFormat) -> str:
        notation = format.notation

        def member(before: str, key: str | None, schema: object) -> str:
            if key is None:
                name = f"/{BARE_KEY}/" if notation.delimiter else self._value({"type": "string"}, root, format)
                spelled = f"{name} {quoted(notation.colon)}"
            else:
                keys = {notation.key(key), *([repr(key) + notation.colon] if notation.is_python else [])}
                spelled = f"({' | '.join(map(self.literal, sorted(keys)))})"
            return f"{self.literal(before)} {spelled} {self._value(schema, root, format)}"

        return '"{" ' + self._members(flat, format, member, "", notation.comma, "}", "}")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def is_any_string(flat: Schema) -> bool:
    return not any(key in flat for key in ("enum", "const", *STRING_KEYWORDS))


def python_constants(flat: Schema) -> list[str]:
    if values := schemas.values_of(flat):
        return [quoted(repr(value)) for value in values if isinstance(value, bool | None)]
    return [word for kind in sorted(schemas.own_types(flat)) for word in PYTHON_CONSTANTS.get(kind, [])]


def without_strings(flat: Schema) -> Schema | None:
    if not (types := sorted(schemas.own_types(flat) - {"string"})):
        return None
    if values := schemas.values_of(flat):
        return {"enum": [value for value in values if not isinstance(value, str)]}
    return flat | {"type": types}


def standing_alone(schema: object, root: Schema) -> Schema:
    """A part of a schema, with all that it refers to."""
    if schema is root or not any("$ref" in part for part, _ in schemas.parts_of(schema)):
        return schemas.named(schema)
    whole = {"allOf": [copy.deepcopy(schema)], "$defs": {"root": copy.deepcopy(root)}}
    for part, _ in schemas.parts_of(whole):
        if isinstance(reference := part.get("$ref"), str):
            part["$ref"] = "#/$defs/root" + reference.removeprefix("#")
    return whole
