"""Compares a catalog model, as `edgespec pull` converts it, with Transformers. Needs torch and transformers."""

import argparse
from contextlib import closing

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from edgespec.cli import files
from edgespec.engine.loading.loader import Models
from edgespec.message import Message
from edgespec.settings import Loading
from edgespec.store import catalog

QUESTION = "Translate 'déjà vu' and 你好, then compute 12345 + 678 in Python:\n\n    print(  x )\t🙂"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="a catalog name without a type, such as smollm2:135m")
    name = f"{parser.parse_args().name}-bf16"
    path, repository = files.find_models(name)[0], catalog.look_up(name).repository

    conversation = [{"role": "user", "content": QUESTION}]
    tokenizer = AutoTokenizer.from_pretrained(repository)
    expected_tokens = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_dict=True)[
        "input_ids"
    ]
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
        expected = model(torch.tensor([expected_tokens])).logits[0, -32:].numpy()
    with closing(Models(path, None, Loading(), print)) as models:
        same_tokens = models.prompts.encode([Message("user", QUESTION)]) == expected_tokens
        logits = models.target.slots[0].feed(expected_tokens, 32).copy()

    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    same_choice = (logits.argmax(axis=1) == expected.argmax(axis=1)).sum()
    print(f"{name}: same tokens: {same_tokens}; logits differ by {error:.2%}; same top token at {same_choice} of 32")
    raise SystemExit(int(not same_tokens or error > 0.02))


if __name__ == "__main__":
    main()
