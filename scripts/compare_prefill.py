"""Measures how fast a prompt is read, beside llama-server and beside another version of edgespec, in turns.

Each program has a process of its own, and reads the same tokens into an empty KV cache. The text is llama.cpp's docs.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from compare_llama_server import SERVER_SETTINGS
from compare_release import version
from llama_server import command_for, post, serving
from llama_source import source_folder

from edgespec.chat.template import Rendered
from edgespec.cli import files, terminal
from edgespec.llama.files.model_file import ModelFile
from edgespec.machine import cpu

Reader = Callable[[list[int]], float]  # gives tokens a second
PROGRAM = """
import json, sys, edgespec
with edgespec.load(sys.argv[1], None, edgespec.Loading(context_size=int(sys.argv[2]))) as engine:
    for line in sys.stdin:
        engine.forget()
        reply = engine.generate(json.loads(line), edgespec.Sampling(max_tokens=1))
        print(reply.stats.prompt_tokens_per_second, flush=True)
"""


@contextmanager
def peer(name: str, model: Path, context: int) -> Iterator[Reader]:
    def read(tokens: list[int]) -> float:
        answer = post(f"{url}/completion", {"prompt": tokens, "n_predict": 1, "cache_prompt": False})
        return answer["timings"]["prompt_per_second"]

    with serving(command_for(model, cpu.usable_cores(), context) + SERVER_SETTINGS[name]) as url:
        yield read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a GGUF file or a catalog name")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", nargs="*", choices=["plain", "plain-flash"], default=["plain", "plain-flash"])
    parser.add_argument("--other", metavar="PYTHON", help="the interpreter of another version of edgespec")
    args = parser.parse_args()
    model, context = files.find_models(args.model)[0], args.tokens + 256
    with closing(ModelFile(model)) as file:
        text = "\n".join(path.read_text("utf-8") for path in sorted((source_folder() / "docs").glob("*.md")))
        tokens = file.vocabulary.encode(Rendered(text, None))[: args.tokens]

    programs = {"edgespec": version(sys.executable, PROGRAM, model.resolve(), context)}
    programs |= {f"llama-server, {name}": peer(name, model, context) for name in args.peers}
    programs |= {"the other version": version(args.other, PROGRAM, model.resolve(), context)} if args.other else {}
    speeds = defaultdict(list)
    with ExitStack() as processes:
        readers = {name: processes.enter_context(program) for name, program in programs.items()}
        for read in readers.values():
            read(tokens[:32])  # so that none is still loading while another is timed
        for turn in range(args.rounds):
            for name in list(readers)[:: -1 if turn % 2 else 1]:
                speeds[name].append(readers[name](tokens))
    rows = [(f"{len(tokens):,} tokens", "tokens a second", "edgespec is")]
    for name, own in speeds.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(speeds["edgespec"], own, strict=True))
        rows.append((name, f"{statistics.median(own):.1f}", f"{ratio:.2f}x"))
    print(terminal.columns(rows))


if __name__ == "__main__":
    main()
