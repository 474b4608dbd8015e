"""Has Ollama create a model for each template in Go's language, and compares its prompts with edgespec's.

python -m scripts.check.ollama smollm2:135m *.gotmpl     any model will do; `ollama` must be on the path

`ollama show --template NAME` prints a model's template. The script runs an Ollama of its own, with a temporary store.
"""

import argparse
import os
import subprocess
import tempfile
import urllib.error
from contextlib import closing
from pathlib import Path

from edgespec.chat.messages import parse_messages
from edgespec.chat.options import ChatOptions
from edgespec.cli import files
from edgespec.engine.loading.defaults import defaults_of
from edgespec.llama.files.model_file import ModelFile
from edgespec.store.model_settings import ModelSettings
from scripts.check.templates import CONVERSATIONS, SYSTEM, TURNS, differing_parts
from scripts.llama_server import free_port, post, running

# Also a reply to continue, two messages in a row from the user, and a late system message.
CASES = [*CONVERSATIONS, TURNS[:2], [TURNS[0], TURNS[2]], [SYSTEM, *TURNS[:2], SYSTEM, TURNS[2]]]


def compare(name: str, address: str) -> str:
    """The first difference, if there is one."""
    path, _ = files.find_models(name)
    if (defaults := defaults_of(ModelSettings(name), path)).left_out:
        return f"not supported: {defaults.left_out}"
    with closing(ModelFile(path)) as file:
        template = file.vocabulary.template(defaults.loading.get("chat_template") or file.chat_template)
    for messages, think in [*((case, None) for case in CASES), (TURNS, False)]:
        body = {"model": name, "messages": messages, "think": think, "stream": False, "_debug_render_only": True}
        try:
            theirs = post(f"{address}/api/chat", body)["_debug_info"]["rendered_template"]
        except urllib.error.HTTPError as error:
            return f"Ollama failed: {error.read().decode()}"
        is_continued = messages[-1]["role"] == "assistant"
        options = ChatOptions(reasoning=think, continue_final_message=is_continued)
        ours = template.render(parse_messages(messages), options).text
        if is_continued:  # edgespec continues it, even where the template would close it
            theirs = "".join(theirs.partition(messages[-1]["content"])[:2])
        if ours != theirs:
            pairs = differing_parts(ours, theirs)
            return f"{[message['role'] for message in messages]}, think {think}; ours and theirs: {pairs}"[:300]
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("templates", nargs="+", type=Path)
    args = parser.parse_args()
    (path, _), address, same = files.find_models(args.model), f"http://127.0.0.1:{free_port()}", 0
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HOME=home, OLLAMA_MODELS=f"{home}/models", OLLAMA_HOST=address, OLLAMA_NO_CLOUD="1")
        with running(["ollama", "serve"], f"{address}/api/version"):
            (modelfile := Path(home, "Modelfile")).write_text(f'FROM "{path}"\n', "utf-8")
            subprocess.run(["ollama", "create", "base", "-f", modelfile], check=True, capture_output=True)
            for source in args.templates:
                template = source.read_text("utf-8")
                post(f"{address}/api/create", {"model": "mine", "from": "base", "template": template, "stream": False})
                same += not (difference := compare("mine", address))
                if difference:
                    print(f"{source.stem}: {difference}", flush=True)
    print(f"{same} of {len(args.templates)} templates give the same prompts.")


if __name__ == "__main__":
    main()
