"""edgespec inspect"""

import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edgespec.cli import aborts, model_parts, options, terminal
from edgespec.errors import EdgespecError, SettingsError, with_flags
from edgespec.settings import Loading

if TYPE_CHECKING:
    from edgespec.engine.loading.spec import ModelSpec
    from edgespec.llama.files.header import Header
    from edgespec.store.model_settings import ModelSettings

Rows = Iterator[tuple[str, str]]


@click.command(epilog=options.examples("inspect smollm2:1.7b", "inspect model.gguf --draft small.gguf"))
@click.argument("model", shell_complete=options.complete_model)
@click.option("--draft", metavar="MODEL", shell_complete=options.complete_model, help="Judge this as its draft.")
@click.option("--parameters", is_flag=True, help="Print only the settings that it brings with it.")
@click.option("--system", is_flag=True, help="Print only its own system prompt.")
@click.option("--template", is_flag=True, help="Print only its chat template.")
@click.option("--license", is_flag=True, help="Print only its license.")
@click.option("-v", "--verbose", is_flag=True, help="Also list its file's metadata.")
def inspect(model: str, draft: str | None, verbose: bool, **parts: bool) -> None:
    """Describe MODEL, and say which draft fits it. Nothing is loaded or downloaded. `show` is the same command.

    With --draft, the exit status is 1 if that file cannot draft for it.
    """
    from edgespec.engine.loading.defaults import defaults_of
    from edgespec.engine.loading.spec import ModelSpec
    from edgespec.llama.files.purpose import purpose_of
    from edgespec.store import drafts, model_settings
    from edgespec.store.model_files import read_header

    asked = [part for part in parts if parts[part]]
    if asked and len(given := asked + ["draft"] * bool(draft) + ["verbose"] * verbose) > 1:
        raise SettingsError(f"--{given[0]} prints nothing else, and --{given[1]} is given too. Leave one of them out.")
    aborts.report()
    own = model_settings.of(model)
    target = read_header(local_file(own.runs))
    defaults = defaults_of(own, target.path)
    spec = ModelSpec(own.runs, target.path, loading=defaults.filled(Loading(parallel=1)), defaults=defaults)
    if asked:
        return model_parts.show(model_parts.PARTS[asked[0]](spec), model, asked[0])
    rows = [*describe(target), *uses(own.runs, target), *own_settings(own, spec)]
    fits, is_draft_named = True, draft not in (None, "auto")
    if target.architecture != "clip" and purpose_of(target) == "generation":
        fits, verdict = judge(target, draft) if draft and is_draft_named else (True, drafts.advice(target))
        is_set = own.draft and not is_draft_named
        rows += [*outlook(spec), ("draft", f"{own.draft}, as models.toml says" if is_set else verdict)]
    elif is_draft_named:
        rows, fits = [*rows, ("draft", f"{draft} does not fit. Only a model that generates text has a draft.")], False
    table = terminal.columns((name, with_flags(text)) for name, text in rows)
    terminal.write(terminal.wrapped(table, sys.stdout) + "\n")
    if verbose:
        single = {key: value for key, value in target.typed_metadata(with_lists=False).items() if value is not None}
        terminal.write(f"\n{model_parts.as_table(single)}\n")
    if not fits:
        raise click.exceptions.Exit(1)


def local_file(name: str) -> Path:
    from edgespec.store import names

    if not (path := names.find(name)):
        raise EdgespecError(f"{name} is not on this machine. `edgespec pull {name}` fetches it.")
    return path


def describe(model: "Header") -> Rows:
    from edgespec.machine.memory import in_words
    from edgespec.store import draft_kinds, trained

    yield "file", f"{model.path} ({in_words(model.size)})"
    if name := model.metadata("general.name"):
        yield "name", name
    if record := trained.record_of(model):
        yield "trained", f"{record.kind}, for {record.target_name}; {record.acceptance:.0%} accepted on held-out text"
    if draft_kinds.has_mtp(model):
        yield "own head", "multi-token prediction, which is used without any flag"
    layers = model.count("block_count") or model.count("vision.block_count")
    shape = f"{layers} layers, {model.parameters / 1e6:,.0f} million parameters"
    yield "architecture", f"{model.architecture}, {shape}"
    total = sum(model.weight_types.values())
    shares = (f"{kind} {size / total:.0%}" for kind, size in model.weight_types.items() if size > total / 200)
    yield "weights", ", ".join(shares) or "none"
    if model.architecture == "clip":
        return
    yield "context", f"trained for {model.trained_context:,} tokens"
    tokenizer = ", ".join(filter(None, (model.metadata(f"tokenizer.ggml.{key}") for key in ("model", "pre"))))
    yield "vocabulary", f"{model.vocab_size:,} tokens ({tokenizer})"


def uses(name: str, model: "Header") -> Rows:
    from edgespec.llama.files.purpose import POOLINGS, purpose_of
    from edgespec.machine.memory import in_words
    from edgespec.store import projector_fit, projectors

    purpose, limits = purpose_of(model), (model.count("embedding.max_length"), model.trained_context)
    longest = f"of up to {min(filter(None, limits), default=0):,} tokens"
    if model.architecture == "clip":
        sense = "images" if projector_fit.can_see(model) else "sound, which edgespec does not read"
        yield "use", f"a projector for {sense}. It is an addition to a model: inspect or run that."
    elif purpose == "embedding":
        pooling = POOLINGS.get(model.count("pooling_type"))
        way = f"{pooling} pooling" if pooling else "no pooling in the file: give --pooling"
        yield "use", f"embedding texts {longest} ({way}), with `edgespec embed` or `edgespec serve`"
    elif purpose == "reranking":
        yield "use", f"reranking pairs of texts {longest}, with `edgespec serve` or the library"
    else:
        has_template = model.metadata("tokenizer.chat_template")
        yield "chat template", "yes" if has_template else "none: use --raw or --chat-template-file"
        if path := projectors.find(model.path, name):
            yield "sees images", f"yes, with {path.name} ({in_words(path.stat().st_size)})"
        else:
            yield "sees images", f"no. {projectors.why_none(model.path)}"


def own_settings(own: "ModelSettings", spec: "ModelSpec") -> Rows:
    if others := [own.name] * bool(own.model) + list(own.aliases):
        yield "also called", f"{', '.join(others)}, in models.toml"
    if settings := model_parts.parameters(spec):
        yield "own settings", ", ".join(" ".join(line.split(maxsplit=1)) for line in settings.split("\n"))
    if system := model_parts.system(spec):
        yield "system prompt", f"{system[:200]}{'…' * (len(system) > 200)}"


def outlook(spec: "ModelSpec") -> Rows:
    """How it would run here, alone and with its own settings."""
    from edgespec.engine.loading.assessment import assess
    from edgespec.machine import memory

    try:
        found = assess(spec)
    except EdgespecError as error:
        yield "runs here", f"no. {error}"
        return
    sizes = f"{memory.in_words(found.memory)} of the {memory.in_words(memory.available())} available"
    yield "runs here", " ".join([f"yes, in {sizes}, with a context of {found.context_size:,}.", *found.notices])
    verdict = found.verdict
    if found.states:
        further = "; each further request adds a state and two checkpoints" * verdict.shares_passes
        yield "states", f"that memory includes {found.states}{further}"
    yield "kernels", found.kernels
    if verdict.has_guarantee:
        yield "guarantee", "the same text with and without speculation; `edgespec check` tests it"
    else:
        yield "guarantee", f"none: {verdict.cause}. Speculation may change a close choice of token."
    if verdict.shares_passes:
        yield "shares passes", "yes, several requests run at once"
    else:
        yield "shares passes", f"no, requests take turns: {verdict.cause}."


def judge(target: "Header", name: str) -> tuple[bool, str]:
    from edgespec.llama.tokens.vocabulary_match import count_differing, is_shared
    from edgespec.store import draft_kinds, draft_search, drafts
    from edgespec.store.draft_gains import expected_gain

    path = local_file(name)
    try:
        with closing(draft_kinds.open_draft(path)) as draft:
            if reason := draft_kinds.why_not(target, draft):
                raise EdgespecError(f"{reason[0].upper()}{reason[1:]}.")
    except EdgespecError as error:
        return False, f"{name} does not fit. {error} {drafts.advice(target)}"
    renamed = count_differing(target, draft)
    padding = abs(target.vocab_size - draft.vocab_size)
    if not is_shared(target, draft):
        reasons = ["It has another vocabulary, so it reads the reply as text."]
    elif renamed or padding:
        reasons = [f"The vocabularies agree but for {renamed} renamed and {padding} added tokens."]
    else:
        reasons = ["The vocabularies are the same."]
    if not draft.tensors:
        reasons.append("It has no weights, though, so it cannot run.")
    elif target.tensors:
        share = draft.size_read() / target.size_read()
        counted = " in active weights" * any(file.count("expert_count") > 1 for file in (target, draft))
        is_dear = not draft_kinds.taps_of(draft) and expected_gain(target, draft) <= 1
        verdict = ", too much to pay" * (is_dear or share > draft_search.LARGEST_SHARE)
        reasons.append(f"It has {share:.0%} of the target's size{counted}{verdict}.")
    if draft_kinds.taps_of(draft):
        reasons.append(f"It is a head, for --spec {draft_kinds.method_of(draft)}.")
    return True, " ".join([f"{name} fits.", *reasons])
