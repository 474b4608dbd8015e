"""Measures replies under three JSON schemas, with speculation and without, in turns."""

import argparse
import json
import time

import jsonschema

import edgespec
from edgespec import Sampling, Speculation


def record(**properties: object) -> dict[str, object]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD = {"type": "string", "maxLength": 16}
CASES = {
    "enum": (
        "Classify this review as JSON: The soup was fine, but we waited an hour.",
        record(sentiment={"enum": ["positive", "negative", "mixed"]}, topic={"enum": ["food", "service", "price"]}),
    ),
    "nested": (
        "Invent a person, as JSON.",
        record(
            name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}, address=record(city=WORD, country=WORD)
        ),
    ),
    "array": (
        "List some fruits as JSON.",
        {"type": "array", "items": record(fruit=WORD, sweet={"type": "boolean"}), "minItems": 2, "maxItems": 3},
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft")
    parser.add_argument("--seeds", type=int, default=20)
    args = parser.parse_args()
    ways = [Speculation(methods=()), Speculation()]
    with edgespec.load(args.model, args.draft) as engine:
        engine.chat("Hello", Sampling(max_tokens=1, json_schema={}))  # the vocabulary is indexed once
        for name, (prompt, schema) in CASES.items():
            seconds, same = dict.fromkeys(ways, 0.0), 0
            for seed in range(args.seeds):
                texts = set()
                for way in ways[:: -1 if seed % 2 else 1]:
                    engine.forget()
                    started = time.perf_counter()
                    reply = engine.chat(prompt, Sampling(seed=seed, json_schema=schema), way)
                    seconds[way] += time.perf_counter() - started - reply.stats.prompt_seconds
                    jsonschema.validate(json.loads(reply.text), schema)
                    texts.add(reply.text)
                same += len(texts) == 1
            print(f"{name}: all valid, {same} of {args.seeds} the same, {seconds[ways[0]] / seconds[ways[1]]:.2f}x")


if __name__ == "__main__":
    main()
