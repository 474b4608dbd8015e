"""Opens the models that a command names."""

import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import edgespec
from edgespec import ChatOptions, Loading, Message, Sampling, Speculation
from edgespec.cli import aborts, files, options, terminal
from edgespec.drafters.registry import OF_A_DRAFT
from edgespec.progress import no_progress
from edgespec.settings import check_draft, may_use_draft

if TYPE_CHECKING:
    from edgespec.server.service import Service

Draft = Path | Literal["auto"] | None
RequestSettings = tuple[Sampling, Speculation, ChatOptions]


def find_pair(model: str, draft: str, speculation: Speculation, may_switch: bool = False) -> tuple[Path, Draft]:
    """A draft that no method uses is left out, unless it was named and the methods `may_switch`."""
    check_draft(speculation, draft != "none")
    named = draft != "auto" and (may_use_draft(speculation) or may_switch)
    target, drafts = files.find_models(model, draft if named else None)
    if draft == "auto" and (kinds := set(speculation.methods or ()) & set(OF_A_DRAFT) - {"draft"}):
        from edgespec.store.drafts import best_of_kind

        return target, best_of_kind(target, kinds)
    return target, "auto" if draft == "auto" and may_use_draft(speculation) else next(iter(drafts), None)


def with_defaults(
    name: str, path: Path, sampling: Sampling, loading: Loading
) -> tuple[Sampling, Loading, list[Message]]:
    """Where no flag is given, the model's own settings hold. Also returns the messages with which it begins."""
    from edgespec.engine.loading.defaults import defaults_of

    defaults, given = defaults_of(name, path), options.given_flags()
    if defaults.left_out:
        terminal.notify(f"These settings of {name} are not supported: {'; '.join(defaults.left_out)}.")
    own = {field: value for field, value in defaults.sampling.items() if field not in given}
    return dataclasses.replace(sampling, **own), defaults.filled(loading), defaults.messages


def open_engine(target: Path, draft: Draft, loading: Loading, quiet: bool = False) -> "edgespec.Engine":
    from edgespec.engine import api

    with nullcontext(no_progress) if quiet else terminal.progress_bars(passing=True) as progress:
        engine = api.load_files(target, draft, loading, terminal.notify, progress)
    if draft == "auto" and not engine.draft and sys.stderr.isatty():
        suggest_draft(target)
    return engine


def suggest_draft(path: Path) -> None:
    """Once for each draft. An empty file in the store records that it was said."""
    from edgespec.llama.files.header import Header
    from edgespec.store import catalog, draft_kinds, drafts

    if draft_kinds.has_mtp(target := Header(path)) or not (entry := drafts.to_pull(target)):
        return
    said = catalog.home() / "suggested" / entry.name.replace(":", "-")
    if not said.exists() and not any(drafts.candidates(target)):
        terminal.notify(f"With a draft model, replies would come faster. {drafts.how_to_pull(entry)}")
        with suppress(OSError):
            said.parent.mkdir(parents=True, exist_ok=True)
            said.touch()


def request_settings(flags: Mapping[str, Any]) -> RequestSettings:
    """What a request gets where it does not say otherwise. Wrong flags are refused here, before anything is opened."""
    sampling, speculation = options.settings_from(Sampling, flags), options.settings_from(Speculation, flags)
    return sampling, speculation, options.settings_from(ChatOptions, flags)


@contextmanager
def open_service(flags: Mapping[str, Any], loading: Loading, settings: RequestSettings) -> Iterator["Service"]:
    """For a command that takes OpenAI's requests."""
    from edgespec.server.service import Service

    model, (sampling, speculation, chat_options) = flags["model"], settings
    models = find_pair(model, flags["draft"], speculation)
    aborts.report(loading.rpc)
    sampling, loading, opening = with_defaults(model, models[0], sampling, loading)
    with open_engine(*models, loading) as engine:
        engine.stream([0], sampling, speculation)  # refuses settings that these models cannot follow
        name = os.path.basename(model) if os.path.exists(model) else model
        name = os.fsencode(name).decode(errors="replace")
        yield Service(engine, name, sampling, speculation, chat_options, flags["reasoning_format"], opening)
