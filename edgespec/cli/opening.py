"""Opens the models that a command names."""

from contextlib import nullcontext
from pathlib import Path
from typing import Literal

import edgespec
from edgespec import Loading, Speculation
from edgespec.cli import files, terminal
from edgespec.progress import no_progress
from edgespec.settings import OF_A_DRAFT, check_draft, may_use_draft

Draft = Path | Literal["auto"] | None


def find_pair(model: str, draft: str, speculation: Speculation, may_switch: bool = False) -> tuple[Path, Draft]:
    """A draft that no method uses is left out, unless it was named and the methods `may_switch`."""
    check_draft(speculation, draft != "none")
    named = draft != "auto" and (may_use_draft(speculation) or may_switch)
    target, drafts = files.find_models(model, draft if named else None)
    if draft == "auto" and (kinds := set(speculation.methods or ()) & set(OF_A_DRAFT) - {"draft"}):
        from edgespec.store.drafts import best_of_kind

        return target, best_of_kind(target, kinds)
    return target, "auto" if draft == "auto" and may_use_draft(speculation) else next(iter(drafts), None)


def open_engine(target: Path, draft: Draft, loading: Loading, quiet: bool = False) -> "edgespec.Engine":
    with nullcontext(no_progress) if quiet else terminal.progress_bars(passing=True) as progress:
        return edgespec.load(target, draft, loading, on_notice=terminal.notify, on_progress=progress)
