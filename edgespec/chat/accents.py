"""Some systems save an accent apart from its letter, which a model has seldom seen. So files are normalised."""

import unicodedata
from typing import Any


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def composed_json(value: object) -> Any:  # noqa: ANN401 - as json.loads gives
    """Of parsed JSON, because in its source an accent could join the n of \\n."""
    if isinstance(value, dict):
        return {composed(key): composed_json(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [composed_json(inner) for inner in value]
    return composed(value) if isinstance(value, str) else value
