"""Compares a response with what Ollama answered to the same request. scripts/check/ollama_replies.py recorded that."""

import json

from scripts.check.ollama_replies import RECORD, form_of

REPLIES = json.loads(RECORD.read_text("utf-8"))["replies"]
INFO = "/model_info/"
NEEDED_INFO = ("general.architecture", "general.parameter_count", "context_length", "embedding_length", "ggml.tokens")


def check_as_recorded(name, response):
    ours, theirs = form_of(response), dict(REPLIES[name])
    # Its keys are those of the model's file, so only those that both have, and those that apps read, are compared.
    our_info, their_info = (
        dict(line.split(" ", 1) for line in form["last"] if line.startswith(INFO)) for form in (ours, theirs)
    )
    for key, kind in their_info.items():
        if key in our_info or key.endswith(NEEDED_INFO):
            assert our_info[key] == kind or (our_info[key], kind) == ("number", "integer"), key  # Go writes 1.0 as 1
    for form in (ours, theirs):
        form["last"] = [line for line in form["last"] if not line.startswith(INFO)]
    assert ours == theirs, name
