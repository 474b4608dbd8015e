"""Opens a model's file that may be another program's, and then says so if it does not load."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from edgespec.errors import EdgespecError, SetupError
from edgespec.llama.files.header import DAMAGED, TOO_NEW, Header
from edgespec.llama.files.model_file import ModelFile
from edgespec.store import catalog, local


def read_header(path: Path) -> Header:
    with explaining(path):
        return Header(path)


def open_model(path: Path, may_be_head: bool = False) -> ModelFile:
    """The caller closes it."""
    with explaining(path):
        return ModelFile(path, may_be_head)


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Ollama checks what it downloads. So a whole file of its that does not load is in a form of its own."""
    try:
        yield
    except EdgespecError as error:
        names = [model.name for model in local.in_ollama() if model.path == path]
        if not names or not str(error).endswith((DAMAGED, TOO_NEW)):
            raise
        source = "hf.co/OWNER/REPO"
        for name in reversed(names):
            with suppress(EdgespecError):
                source = entry.full_name if (entry := catalog.look_up(name)) else source
        cause = str(error).removesuffix(DAMAGED).removesuffix(TOO_NEW).partition(f"{path}: ")[2].rstrip(". ")
        if has_own_encoder(path):
            raise SetupError(
                f"Ollama keeps {names[0]} in a form that only it loads, with the vision encoder inside the model's "
                f"file. `edgespec pull {source}` fetches the model and its projector from the hub."
            ) from error
        raise SetupError(
            f"Ollama keeps {names[0]} in a form that only it loads ({cause}). "
            f"`edgespec pull {source}` fetches a GGUF file of the model from the hub."
            + " If that fails too, the model is too new: upgrade edgespec."
            * str(error).endswith(TOO_NEW)
        ) from error


def has_own_encoder(path: Path) -> bool:
    """llama.cpp wants a vision encoder in a file of its own, and refuses a model with tensors that it does not use."""
    with suppress(EdgespecError):
        return any(name.startswith("v.") for name in Header(path).tensors)
    return False
