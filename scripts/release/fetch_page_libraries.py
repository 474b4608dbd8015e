"""Fetches the chat page's libraries with npm, in the versions that its libraries.json gives, and changes none.

The entries below markdown-it/ are for the licences of the packages that its bundle holds.
"""

import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

FOLDER = Path(__file__).parents[2] / "edgespec/server/page/libraries"


def fetch(name: str, package: str, version: str, integrity: str, files: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = ["npm", "pack", "--json", "--ignore-scripts", f"{package}@{version}"]
        (packed,) = json.loads(subprocess.check_output(command, cwd=scratch))
        if packed["integrity"] != integrity:
            raise SystemExit(f"{package} {version} has the integrity {packed['integrity']}, which is not on record.")
        with tarfile.open(Path(scratch, packed["filename"])) as archive:
            contents = {Path(file).name: archive.extractfile(f"package/{file}").read() for file in files}
    shutil.rmtree(FOLDER / name, ignore_errors=True)
    (FOLDER / name).mkdir()
    for file, data in contents.items():
        (FOLDER / name / file).write_bytes(data)
    print(f"{package} {version}: {', '.join(contents)}")


if __name__ == "__main__":
    for name, library in json.loads((FOLDER / "libraries.json").read_text()).items():
        fetch(name, library["package"], library["version"], library["integrity"], library["files"])
