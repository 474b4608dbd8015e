import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import PIL.Image

from edgespec.cli import files
from scripts.check import ollama_clients
from scripts.llama_server import serving_edgespec

HERE = Path(__file__).parent
MODELS = {"chat": "smollm2:360m", "agent": "smollm3:3b", "vision": "smolvlm:256m", "embedder": "all-minilm:l6"}


def main() -> None:
    parser = argparse.ArgumentParser(description=ollama_clients.__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", help="one program's name")
    for role, name in MODELS.items():
        parser.add_argument(f"--{role}", default=name, help="it must think and call tools" * (role == "agent"))
    args = parser.parse_args()
    names = {role.upper(): getattr(args, role) for role in MODELS}
    files.find_models(*names.values())
    python, failed = args.folder / "venv/bin/python", []
    commands = {
        "official": [python, HERE / "official.py"],
        "javascript": ["node", "--input-type=module", "--eval", (HERE / "official.mjs").read_text("utf-8")],
        "command_line": [python, HERE / "command_line.py"],
        "langchain": [python, HERE / "with_langchain.py"],
        "llama_index": [python, HERE / "with_llama_index.py"],
    }
    with tempfile.TemporaryDirectory() as home, serving_edgespec() as url:
        PIL.Image.new("RGB", (64, 64), "red").save(picture := Path(home, "picture.png"))
        environment = os.environ | names | {"OLLAMA_HOST": url, "HOME": home, "PICTURE": str(picture), "NO_PROXY": "*"}
        for name, command in commands.items():
            if args.only in (None, name):
                print(f"# {name}", flush=True)
                done = subprocess.run(command, cwd=args.folder, env=environment, stdin=subprocess.DEVNULL)
                failed += [name] * bool(done.returncode)
    sys.exit(f"These failed: {', '.join(failed)}." if failed else None)


if __name__ == "__main__":
    main()
