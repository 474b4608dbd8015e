"""Ollama passes over a key that it does not know, so its apps send many. Here the server's user is told of each."""

import difflib
import itertools
from collections.abc import Iterator

from edgespec.server.apis.fields import EMPTY, LONGEST_NAME, Fields
from edgespec.server.apis.other_fields import is_idle

MOST_TOLD = 16  # of one request


def notices(body: Fields) -> Iterator[str]:
    given = (body.model_extra or {}).items()
    unknown = (name for name, value in given if not (is_idle(name, value) or value in EMPTY or name in body.harmless))
    for name in (name[:LONGEST_NAME] for name in itertools.islice(unknown, MOST_TOLD)):
        guess = "".join(f" Did it mean {close}?" for close in difflib.get_close_matches(name, body.names(), 1, 0.8))
        yield f"A request has {name!a}, which is passed over, as Ollama passes over what it does not know.{guess}"
