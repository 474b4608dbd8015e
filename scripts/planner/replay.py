"""Records a target's and a draft's outputs once, and replays them against the planner on simulated machines.

python -m scripts.planner.replay record smollm2:1.7b smollm2:135m recording.json
python -m scripts.planner.replay replay recording.json
"""

import argparse
import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from edgespec.cli import bench_runs, files
from edgespec.cli.bench_report import show_tables, table_of
from edgespec.engine.api import Engine
from edgespec.engine.core import EngineCore
from edgespec.engine.loading.loader import Models
from edgespec.llama.context import LlamaModel
from edgespec.sampling.sampler import top_ids
from edgespec.settings import Loading, Sampling, Speculation
from scripts.planner.simulation import MACHINES, Recording, Simulation, Top

TUNING_PROMPTS = Path(__file__).with_name("tuning_prompts.jsonl")  # the benchmark's are kept for measuring


def tops(model: LlamaModel, prompt: list[int], reply: list[int]) -> list[Top]:
    (slot := model.slots[0]).truncate(0)
    model.expect(prompt)
    slot.feed(prompt[:-1], 0)
    inputs, rows = [prompt[-1], *reply[:-1]], []
    # A draft's shortlist must not know tokens before they are committed, so a draft reads them one by one.
    width = 1 if model.placement.common_tokens else 32
    for start in range(0, len(inputs), width):
        model.expect(part := inputs[start : start + width])
        rows += [[(int(t), float(row[t])) for t in top_ids(row, 8)] for row in slot.feed(part, len(part))]
    return rows


def record(args: argparse.Namespace) -> None:
    target, (draft,) = files.find_models(args.model, args.draft)
    recordings = []
    with Engine(EngineCore(models := Models(target, draft, Loading(parallel=1), print))) as engine:
        for prompt in bench_runs.read_prompts(args.prompts):
            tokens = engine.encode(prompt.messages)
            reply = engine.generate(tokens, Sampling(temperature=0, max_tokens=128), Speculation())
            if len(reply.tokens) > 1:
                outputs = (tops(model, tokens, reply.tokens) for model in (models.target, models.draft))
                recordings.append(asdict(Recording(prompt.category, tokens, *outputs)))
    args.file.write_text(json.dumps(recordings))


def renumbered(fields: dict) -> tuple[Recording, int]:
    """With only the tokens that occur, which makes a replay quick; and how many those are."""
    ids = defaultdict(lambda: len(ids) + 8)  # the first ids are what a target says off the text
    prompt = [ids[token] for token in fields["prompt"]]
    target, draft = ([[(ids[t], logit) for t, logit in top] for top in fields[name]] for name in ("target", "draft"))
    return Recording(fields["category"], prompt, target, draft), len(ids) + 8


def replay(args: argparse.Namespace) -> None:
    recordings, sizes = zip(*map(renumbered, json.loads(args.file.read_text())), strict=True)
    categories = list(dict.fromkeys(recording.category for recording in recordings))
    rows = []
    for machine in MACHINES:
        for draft_size in (args.draft_size, 0):
            speedups = defaultdict(list)
            for seed in range(args.seeds):
                simulation = Simulation(machine, max(sizes), draft_size, seed)
                for recording in recordings:
                    speedups[recording.category].append(simulation.run(recording)[0])
            means = [geometric_mean(np.concatenate(list(speedups.values()))), *map(geometric_mean, speedups.values())]
            rows.append([f"{machine}, {'draft' if draft_size else 'no draft'}", *(f"{mean:.3f}" for mean in means)])
    show_tables(table_of(["speed-up over plain", "all", *categories], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recorder, player = commands.add_parser("record"), commands.add_parser("replay")
    recorder.add_argument("model")
    recorder.add_argument("draft")
    recorder.add_argument("--prompts", type=Path, default=TUNING_PROMPTS)
    player.add_argument("--draft-size", type=float, default=0.11, help="a draft step's cost, in target passes")
    player.add_argument("--seeds", type=int, default=3, help="of the clock's noise")
    for command, action in ((recorder, record), (player, replay)):
        command.add_argument("file", type=Path)
        command.set_defaults(action=action)
    args = parser.parse_args()
    args.action(args)


if __name__ == "__main__":
    main()
