"""Measures how often a draft model is right after a long prompt, by how much of the prompt it sees.

The target answers each prompt greedily, and the draft then guesses each token of that reply. The prompts hold files of
llama.cpp's source, so the figures say nothing of the texts that the other benchmarks use.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from edgespec import ChatOptions, Loading, Message, Sampling, Speculation
from edgespec.chat.prompt import Prompt
from edgespec.cli import files, terminal
from edgespec.drafters.base import Drafter
from edgespec.drafters.lookup import Lookup
from edgespec.engine.api import Engine
from edgespec.engine.core import EngineCore
from edgespec.engine.loading.loader import Models
from edgespec.model import Slot
from edgespec.sampling.sampler import Sampler
from scripts.llama_source import source_folder

SIZES = (192, 256, 384, 512, 1024, 1536)  # tokens that the draft sees when the reply begins
GREEDY = Sampling(temperature=0, max_tokens=128)
TASKS = [
    ("docs/build.md", "{}\n\nSummarise this document."),
    ("gguf-py/gguf/gguf_reader.py", "```python\n{}\n```\n\nWrite a function that uses this class to list all tensors."),
    ("grammars/README.md", "Explain this text to a beginner, with an example of your own.\n\n{}"),
    ("examples/simple/simple.cpp", "```cpp\n{}\n```\n\nReview this program. What could go wrong in it?"),
    ("CONTRIBUTING.md", "{}\n\nI want to send my first patch. What must I do before I open a pull request?"),
    ("gguf-py/gguf/lazy.py", "Add docstrings to this file, and reply with all of it.\n\n```python\n{}\n```"),
    ("docs/development/HOWTO-add-model.md", "{}\n\nWrite an email that asks a colleague to add a model in this way."),
    ("SECURITY.md", "{}\n\nThat aside, why is the sky blue?"),
]


def prompt_for(models: Models, task: tuple[str, str], characters: int) -> Prompt:
    text = (source_folder() / task[0]).read_text("utf-8")[:characters]
    return models.prompts.encode([Message("user", task[1].format(text))], ChatOptions(reasoning=False))


def hits(drafter: Drafter, prompt: Prompt, reply: list[int]) -> list[bool]:
    sampler = Sampler(GREEDY, coupled=True)
    guesses = (drafter.guess([*prompt.tokens, *reply[:at]], (), sampler) for at in range(1, len(reply)))
    return [guess.tokens[:1] == (token,) for guess, token in zip(guesses, reply[1:], strict=True)]


def measure(method: Drafter, slot: Slot, prompt: Prompt, reply: list[int], size: int) -> Counter[str]:
    method.forget()
    (drafter := method.for_slot(slot)).follow(prompt)
    text = [*prompt.tokens, reply[0]]
    if not (windows := drafter.windows(text)):
        raise SystemExit("The prompts are so short that the draft sees them whole. Raise --characters.")
    drafter.use_window(text, window := min(windows, key=lambda window: abs(window.seen - size)))
    started = time.perf_counter()
    while drafter.read_ahead(text, 64):
        pass
    read = time.perf_counter()
    own = hits(drafter, prompt, reply)
    seconds = {"reading": read - started, "steps": time.perf_counter() - read}
    drafter.release(text)
    missed = [is_right for is_right, is_copy in zip(own, hits(Lookup(), prompt, reply), strict=True) if not is_copy]
    counts = {"tokens": len(own), "right": sum(own), "missed": len(missed), "put right": sum(missed)}
    return Counter(counts | seconds | {"prompts": 1, "seen": window.seen})


def report(totals: dict[int, Counter[str]]) -> None:
    columns: dict[str, Callable[[Counter[str]], str]] = {
        "tokens seen": lambda total: f"{total['seen'] / total['prompts']:.0f}",
        "right": lambda total: f"{total['right'] / total['tokens']:.1%}",
        "where lookup is wrong": lambda total: f"{total['put right'] / max(1, total['missed']):.1%}",
        "reading, s": lambda total: f"{total['reading'] / total['prompts']:.2f}",
        "a guess, ms": lambda total: f"{1e3 * total['steps'] / total['tokens']:.1f}",
    }
    rows = [tuple(cell(total) for cell in columns.values()) for total in totals.values()]
    print(terminal.columns([tuple(columns), *rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--characters", type=int, default=7000, help="of each file")
    args = parser.parse_args()
    target, (draft,) = files.find_models(args.model, args.draft)
    totals: dict[int, Counter[str]] = defaultdict(Counter)
    with Engine(EngineCore(models := Models(target, draft, Loading(), print))) as engine:
        if not models.draft or "draft" not in models.speculator.drafters:
            raise SystemExit(f"{args.draft} is not loaded as a draft model.")
        for task in TASKS:
            prompt = prompt_for(models, task, args.characters)
            reply = engine.generate(prompt, GREEDY, Speculation(methods=["lookup"])).tokens
            for size in SIZES:
                totals[size].update(
                    measure(models.speculator.drafters["draft"], models.target.slots[0], prompt, reply, size)
                )
    report(totals)


if __name__ == "__main__":
    main()
