"""Renders conversations with every chat template in llama.cpp's source, and compares with llama-server.

python -m scripts.check.templates smollm2:135m     any model will do: it lends its vocabulary
"""

import argparse
import difflib
import re
import urllib.error
from contextlib import closing
from pathlib import Path

from edgespec.chat.messages import parse_messages
from edgespec.cli import files
from edgespec.errors import EdgespecError
from edgespec.llama.files.model_file import ModelFile
from scripts import llama_source
from scripts.llama_server import post, serving

SYSTEM = {"role": "system", "content": "Be brief."}
TURNS = [
    {"role": "user", "content": " Héllo,\n\n世界! {{ 7 * 7 }} <b>&"},
    {"role": "assistant", "content": "Hi.\n"},
    {"role": "user", "content": "And now?"},
]
CONVERSATIONS = [TURNS[:1], [SYSTEM, TURNS[0]], TURNS, [SYSTEM, *TURNS]]


def differing_parts(ours: str, theirs: str) -> list[tuple[str, str]]:
    changes = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    return [(ours[a:b], theirs[c:d]) for kind, a, b, c, d in changes if kind != "equal"]


def compare(file: ModelFile, source: Path, address: str) -> str:
    """The first difference, if there is one."""
    vocabulary = file.vocabulary
    for conversation in CONVERSATIONS:
        try:
            text = post(f"{address}/apply-template", {"messages": conversation})["prompt"]
            theirs = post(f"{address}/tokenize", {"content": text, "add_special": True})["tokens"]
        except urllib.error.HTTPError:
            continue  # there is nothing to agree with
        try:
            rendered = vocabulary.template(files.read_text_file(source)).render(parse_messages(conversation))
        except EdgespecError as error:
            return str(error)
        if vocabulary.encode(rendered) != theirs:
            return f"{len(conversation)} messages, ours and theirs: {differing_parts(rendered.text, text)}"[:300]
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--only", default="*", help="a pattern for the templates' names")
    args = parser.parse_args()
    path, _ = files.find_models(args.model)
    sources = sorted((llama_source.source_folder() / "models" / "templates").glob(f"{args.only}.jinja"))
    sources = [source for source in sources if not re.search("-tts|-ASR", source.stem)]  # for speech, not chat
    command, same = [str(llama_source.build_server()), "-m", str(path), "-c", "256", "--no-warmup"], 0
    with closing(ModelFile(path)) as file:
        for source in sources:
            with serving([*command, "--chat-template-file", str(source)]) as address:
                difference = compare(file, source, address)
            same += not difference
            if difference:
                print(f"{source.stem}: {difference}", flush=True)
    print(f"{same} of {len(sources)} templates give the same tokens.")


if __name__ == "__main__":
    main()
