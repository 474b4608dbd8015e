"""Has lm-eval score two tasks through edgespec's server and through Transformers, and compares the results.

It needs `pip install 'lm_eval[api]' accelerate`. Both tasks are made of llama.cpp's docs, so no data set is fetched:
the perplexity of whole pages, and the choice of a sentence's true end among four.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts import llama_source
from scripts.llama_server import serving_edgespec

TOLERANCE = 0.01
PAGES, PAGE_LENGTH, QUESTIONS, CHOICES = 6, 6000, 60, 4
CONTEXT = 1024  # so that a page takes several windows
TASKS = {
    "endings": {
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "pages": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "byte_perplexity"}],
    },
}


def write_tasks(folder: Path) -> None:
    pages = [path.read_text() for path in sorted((llama_source.source_folder() / "docs").rglob("*.md"))]
    rng, found = random.Random(0), re.findall(r"\b[A-Z][a-z]+(?: [\w,-]+){13,30}\.", "\n".join(pages))
    sentences = [sentence.split() for sentence in rng.sample(sorted(set(found)), QUESTIONS)]
    questions = []
    for index, words in enumerate(sentences):
        rivals = [sentences[(index + step - index % CHOICES) % QUESTIONS] for step in range(CHOICES)]
        endings = [" ".join(rival[10:]) for rival in rivals]
        questions.append({"start": " ".join(words[:10]), "endings": endings, "right": index % CHOICES})
    long_pages = [{"text": page[:PAGE_LENGTH]} for page in pages if len(page) > PAGE_LENGTH]
    for name, items in {"endings": questions, "pages": long_pages[:PAGES]}.items():
        (data := folder / f"{name}.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **source, **TASKS[name]}))


def evaluate(python: str, folder: Path, backend: str, settings: str) -> dict[str, float]:
    """Each metric, and the log-likelihood of each choice."""
    command = [python, "-m", "lm_eval", "--model", backend, "--model_args", settings, "--batch_size", "4"]
    command += ["--include_path", str(folder), "--tasks", ",".join(TASKS), "--log_samples", "--device", "cpu"]
    subprocess.run([*command, "--output_path", str(output := folder / backend)], check=True, stdout=sys.stderr)
    results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
    found = {
        f"{task}: {m['metric']}": results[task][f"{m['metric']},none"]
        for task in TASKS
        for m in TASKS[task]["metric_list"]
    }
    for sample in map(json.loads, next(output.rglob("samples_endings_*.jsonl")).read_text().splitlines()):
        found |= {
            f"choice {sample['doc_id']}.{n}": float(score) for n, (score, _) in enumerate(sample["filtered_resps"])
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.check.scoring", description=__doc__)
    parser.add_argument("--model", default="smollm2:135m-f16")
    parser.add_argument("--repository", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of the same weights")
    parser.add_argument("--python", default=sys.executable, help="one that has lm-eval")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name))
        with serving_edgespec(args.model, "--draft", "none") as url:
            # This backend makes its windows two tokens shorter than it is told.
            settings = f"model={args.repository},base_url={url}/v1/completions,max_length={CONTEXT + 2}"
            ours = evaluate(args.python, folder, "local-completions", settings)
        theirs = evaluate(args.python, folder, "hf", f"pretrained={args.repository},dtype=float32,max_length={CONTEXT}")
    errors = {key: abs(ours[key] / theirs[key] - 1) for key in theirs}
    for key in (key for key in theirs if not key.startswith("choice")):
        print(f"{key}: {ours[key]:.4f} against {theirs[key]:.4f}, which differ by {errors[key]:.3%}")
    worst = max(error for key, error in errors.items() if key.startswith("choice"))
    print(f"The log-likelihoods of {QUESTIONS * CHOICES} choices differ by at most {worst:.3%}")
    sys.exit(max(errors.values()) > TOLERANCE)


if __name__ == "__main__":
    main()
