"""Runs a real Ollama on loopback, with a temporary store and no network."""

import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from scripts.llama_server import free_port, running


class Ollama(NamedTuple):
    url: str
    store: Path


@contextmanager
def serving_ollama(modelfiles: Mapping[str, str]) -> Iterator[Ollama]:
    """With a model for each name. `ollama` must be on the path."""
    with tempfile.TemporaryDirectory() as home:
        ollama = Ollama(f"http://127.0.0.1:{free_port()}", Path(home, "models"))
        own = {"HOME": home, "OLLAMA_MODELS": str(ollama.store), "OLLAMA_HOST": ollama.url, "OLLAMA_NO_CLOUD": "1"}
        with running(["ollama", "serve"], f"{ollama.url}/api/version", env=os.environ | own):
            for name, text in modelfiles.items():
                (path := Path(home, "Modelfile")).write_text(text, "utf-8")
                command = ["ollama", "create", name, "-f", str(path)]
                subprocess.run(command, check=True, capture_output=True, env=os.environ | own)
            yield ollama
