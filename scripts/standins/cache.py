"""Keeps the stand-ins outside the checkout, each written when it is first asked for."""

import tempfile
from pathlib import Path

from edgespec.cli import files
from scripts.llama_source import CACHE
from scripts.standins.full_size import STAND_INS, write_stand_in
from scripts.standins.graft import HOSTS, write_graft

FOLDER = CACHE / "stand-ins"
GRAFTS = {f"graft-{size}-{host}": (f"smollm2:{size}", host) for size in ("360m", "135m") for host in HOSTS}
NAMES = [*STAND_INS, *GRAFTS]


def stand_in(name: str, anew: bool = False) -> Path:
    path = FOLDER / f"{name}.gguf"
    if anew or not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
            partial = Path(scratch, path.name)
            if name in GRAFTS:
                donor, host = GRAFTS[name]
                write_graft(partial, files.find_models(donor)[0], host)
            else:
                write_stand_in(partial, name)
            partial.replace(path)
    return path
