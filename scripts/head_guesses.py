"""Compares a head's guesses with those that llama-server makes from the same two files.

llama-server writes a greedy reply, and its log shows each batch that it verifies. edgespec's drafter is then asked for
its best guess at each place of each of those batches.

A block's guesses depend on its length. So give scripts.compare the --draft-length that edgespec's block has: 7 for a
block of 8, or 8 if DSpark's first row guesses too.
"""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from edgespec.engine.loading.loader import Models
from edgespec.llama.files.header import Header
from edgespec.model import rewind
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Loading, Sampling
from edgespec.store.draft_kinds import method_of
from scripts.llama_server import command_for, post, serving

CONTEXT = 1024
TYPES = {"dflash": "draft-dflash", "eagle": "draft-eagle3", "nextn": "draft-mtp", "assistant": "draft-mtp"}
TOKEN = re.compile(r"(\d+): id = +(\d+) \(.*?\), pos = +(\d+), [^\n]*output = (\d)", re.S)


class Round(NamedTuple):
    text: list[int]
    guesses: tuple[int, ...]


class Agreement(NamedTuple):
    same: int
    near_ties: int
    different: int


def logged_chains(log: str) -> Iterator[tuple[int, list[int]]]:
    """The first position and the tokens of each batch that wants logits after all of several tokens."""
    batches: list[list[tuple[int, int, int]]] = []
    for index, token, position, is_output in (map(int, match) for match in TOKEN.findall(log)):
        batches += [[]] * (index == 0)
        batches[-1].append((token, position, is_output))
    for batch in batches:
        if len(batch) > 1 and all(is_output for _, _, is_output in batch):
            yield batch[0][1], [token for token, _, _ in batch]


def rounds_of_server(target: Path, head: Path, prompt: Sequence[int] | str, length: int, tokens: int) -> list[Round]:
    file = Header(head)
    with tempfile.TemporaryDirectory() as folder:
        command = ["env", "LLAMA_BATCH_DEBUG=2", *command_for(target, 1, CONTEXT), "--flash-attn", "on"]
        command += ["--model-draft", str(head), "--spec-type", TYPES[method_of(file)]]
        command += ["--spec-draft-n-max", str(length), "--spec-draft-p-min", "0"]
        with serving([*command, "--verbose", "--log-file", f"{folder}/log"]) as url:
            if isinstance(prompt, str):
                prompt = post(f"{url}/tokenize", {"content": prompt, "add_special": True})["tokens"]
            request = {"prompt": list(prompt), "n_predict": tokens, "temperature": 0, "return_tokens": True}
            # Random weights write bytes that are no text, and llama-server fails on a reply that ends in those.
            request |= {"ignore_eos": True, "logit_bias": [[token, False] for token in byte_tokens(file)]}
            text = [*prompt, *post(f"{url}/completion", request)["tokens"]]
        log = Path(folder, "log").read_text(errors="replace")
    mask = int(file.metadata("tokenizer.ggml.mask_token_id") or -1)
    chains = {first: chain for first, chain in logged_chains(log) if set(chain[1:]) != {mask}}
    return [
        Round(text[: first + 1], tuple(chain[1:]))
        for first, chain in chains.items()
        if first >= len(prompt) and chain[0] == text[first]
    ]


def byte_tokens(file: Header) -> list[int]:
    return [token for token, text in enumerate(file.tokens) if re.fullmatch(rb"<0x[89A-F].>", text)]


def compare(target: Path, head: Path, rounds: list[Round], kernels: str, tie: float, first: int = 0) -> Agreement:
    """From the guess of the index `first` on. It is a near tie if their guess has `tie` of the best one's chance."""
    same = near_ties = different = 0
    loading = Loading(context_size=CONTEXT, threads=1, parallel=1, kernels=kernels)
    with closing(Models(target, head, loading, print)) as models:
        slot, sampler = models.target.slots[0], Sampler(Sampling(temperature=0), True)
        drafter = models.speculator.drafters[method_of(Header(head))].for_slot(slot)
        for text, guesses in rounds:
            slot.feed(rewind(slot, text)[:-1], 0)
            for depth, theirs in enumerate(guesses):
                ours = drafter.guess(text, guesses[:depth], sampler)
                chances = dict(zip(ours.tokens, ours.chances, strict=True))
                if depth < first:
                    continue
                if ours.tokens[:1] == (theirs,):
                    same += 1
                elif theirs in chances and chances[theirs] >= tie * ours.chances[0]:
                    near_ties += 1
                else:
                    different += 1
    return Agreement(same, near_ties, different)
