"""What Python 3.10 would refuse, and neither ruff nor mypy sees."""

import ast
import re
from pathlib import Path

import edgespec

ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)
POSSESSIVE_OR_ATOMIC = re.compile(r"[*+?}]\+|\(\?>")


def patterns_in(path):
    for call in ast.walk(ast.parse(path.read_bytes())):
        match call:
            case ast.Call(ast.Attribute(ast.Name("re")), [ast.Constant(str(pattern)), *_]):
                yield pattern


def test_no_pattern_for_re_has_a_possessive_repeat_or_an_atomic_group():
    patterns = [pattern for path in Path(edgespec.__file__).parent.rglob("*.py") for pattern in patterns_in(path)]
    assert patterns
    assert not [pattern for pattern in patterns if POSSESSIVE_OR_ATOMIC.search(ESCAPE_OR_CLASS.sub("x", pattern))]
