"""Writes the grammar of a call's arguments."""

import copy
import json
from collections.abc import Callable, Sequence

from edgespec.chat.calls.notation import BARE_KEY, Notation, Pairs
from edgespec.chat.tools import Tool
from edgespec.sampling import schemas
from edgespec.sampling.grammar import LENIENT, Enforced, enforceable, json_layout, regex_for_lark
from edgespec.sampling.lark import Lark, quoted
from edgespec.sampling.schemas import Schema

PYTHON_CONSTANTS = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
SINGLE_QUOTED = r"""/'([^'\\\x00-\x08\x0b-\x1f]|\\['"\\\/bfnrt])*'/"""
STRING_KEYWORDS = ("pattern", "format", "minLength", "maxLength")
MAX_ITEMS = 1000  # of an array, that are counted


def enforced(tool: Tool) -> Enforced:
    return enforceable({"type": "object"} | tool.parameters, f"schema in `{tool.place}`", tool.strict)


def object_rule(lark: Lark, tool: Tool, notation: Notation) -> str:
    """An expression for the tool's arguments as one object, with its braces."""
    root = enforced(tool).schema
    return ArgumentGrammar(lark).value(root, root, notation)


def pairs_rule(lark: Lark, tool: Tool, notation: Notation, pairs: Pairs, opening: str, closing: str, empty: str) -> str:
    """An expression for `opening PAIRS closing`, or for `empty` if the tool needs no arguments. All are expressions."""
    root, grammar = enforced(tool).schema, ArgumentGrammar(lark)

    def pair(before: str, key: str | None, schema: object) -> str:
        return grammar.pair(before, key, schema, root, notation, pairs)

    texts = opening, lark.literal(pairs.separator), closing, empty
    return f"({' | '.join(grammar.members(flat, pair, *texts) for flat in schemas.alternatives_of(root, root))})"


class ArgumentGrammar:
    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def json(self, schema: Schema, notation: Notation) -> str:
        options = json_layout(notation.comma, notation.colon) | LENIENT
        return self._lark.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def members(
        self,
        flat: Schema,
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
        first, rest = empty, closing
        if not properties and others is not False:
            return self._lark.rule(
                f"{member(opening, None, others)} ({member(separator, None, others)})* {rest} | {first}"
            )
        for name in reversed(properties):
            may_skip = name not in required
            first = self._lark.rule(f"{member(opening, name, properties[name])} {rest}" + f" | {first}" * may_skip)
            rest = self._lark.rule(f"({member(separator, name, properties[name])}){'?' * may_skip} {rest}")
        return first

    def _key(self, before: str, key: str | None, after: str) -> str:
        """A key stays text, whatever it spells."""
        return f"{before} {f'/{BARE_KEY}/' if key is None else quoted(key)} {self._lark.literal(after)}"

    def pair(self, before: str, key: str | None, schema: object, root: Schema, notation: Notation, pairs: Pairs) -> str:
        if not pairs.string_close:
            return f"{self._key(before, key, pairs.value_open)} {self.value(schema, root, notation)}"
        ways, flats = [], schemas.alternatives_of(schema, root)
        if strings := [flat for flat in flats if "string" in schemas.own_types(flat)]:
            ways.append(f"{self._key(before, key, pairs.string_open)} {self._raw(strings, pairs.string_close)}")
        # Where the tags are the same, a string that may be anything also spells the other values.
        is_covered = pairs.string_open == pairs.value_open and any(map(is_any_string, strings))
        if not is_covered and (others := [other for flat in flats if (other := without_strings(flat))]):
            values = [self.value(other, root, notation) for other in others]
            values += [word for other in others for word in python_constants(other)]
            end = self._lark.literal(pairs.value_close)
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
        cut = min((end.index(mark) for mark in self._lark.specials if mark in end), default=len(end))
        word = f"(({' | '.join(allowed)}) & ~(/(?s:.*)/ {quoted(end)} /(?s:.*)/)) {quoted(end[:cut]) if cut else ''}"
        return f"{self._lark.once(('raw', word), lambda: self._lark.rule(word, 'T'))} {self._lark.literal(end[cut:])}"

    def value(self, schema: object, root: Schema, notation: Notation) -> str:
        def body() -> str:
            if notation.is_json:
                return self.json(standing_alone(schema, root), notation)
            flats = schemas.alternatives_of(schema, root)
            return " | ".join(way for flat in flats for way in self._ways(flat, root, notation))

        return self._lark.once((repr(schema), str(id(root)), repr(notation)), body)

    def _ways(self, flat: Schema, root: Schema, notation: Notation) -> list[str]:
        """For a notation that llguidance does not know."""
        types = schemas.own_types(flat)
        if values := schemas.values_of(flat):
            spellings = {*map(notation.write, values), *(map(repr, values) if notation.is_python else ())}
            spellings |= set(map(Notation().write, values)) if notation.is_python else set()
            return list(map(self._lark.literal, sorted(spellings)))
        ways = python_constants(flat) if notation.is_python else []
        if scalars := sorted(types - {"object", "array"} - ({"string"} if notation.delimiter else set())):
            own = {key: flat[key] for key in (*schemas.BOUNDS, "multipleOf", *STRING_KEYWORDS) if key in flat}
            ways.append(self.json(own | {"type": scalars}, Notation()))
        if "string" in types and notation.delimiter:
            ways.append(f"{self._lark.literal(notation.delimiter)} {self._raw([flat], notation.delimiter)}")
        elif "string" in types and is_any_string(flat):
            ways.append(SINGLE_QUOTED)
        if "array" in types:
            ways.append(self._array(flat, root, notation))
        if "object" in types:
            ways.append(self._object(flat, root, notation))
        return ways

    def _array(self, flat: Schema, root: Schema, notation: Notation) -> str:
        comma, items = quoted(notation.comma), flat.get("items", True)
        if fixed := schemas.listed(flat.get("prefixItems", items)):
            return '"[" ' + f" {comma} ".join(self.value(item, root, notation) for item in fixed) + ' "]"'
        item, least, most = self.value(items, root, notation), flat.get("minItems", 0), flat.get("maxItems")
        if most == 0:
            return '"[" "]"'
        count = f"{max(0, min(least, MAX_ITEMS) - 1)},{'' if most is None else min(most, MAX_ITEMS) - 1}"
        more = f"({comma} {item}){{{count}}}" if most != 1 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, flat: Schema, root: Schema, notation: Notation) -> str:
        def member(before: str, key: str | None, schema: object) -> str:
            if key is None:
                name = f"/{BARE_KEY}/" if notation.delimiter else self.value({"type": "string"}, root, notation)
                spelled = f"{name} {quoted(notation.colon)}"
            else:
                keys = {notation.key(key), *([repr(key) + notation.colon] if notation.is_python else [])}
                spelled = f"({' | '.join(map(self._lark.literal, sorted(keys)))})"
            return f"{before} {spelled} {self.value(schema, root, notation)}"

        return '"{" ' + self.members(flat, member, "", quoted(notation.comma), '"}"', '"}"')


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
