"""Opens a model's file that may be another program's, and then says so if it does not load."""

from pathlib import Path

from edgespec.llama.files.header import Header
from edgespec.llama.files.model_file import ModelFile
from edgespec.store.ollama import explaining


def read_header(path: Path) -> Header:
    with explaining(path):
        return Header(path)


def open_model(path: Path, may_be_head: bool = False) -> ModelFile:
    """The caller closes it."""
    with explaining(path):
        return ModelFile(path, may_be_head)
