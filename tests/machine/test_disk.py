"""Scratch files and folders do not outlive their runs."""

import os
import subprocess
import sys

import pytest

from edgespec.machine import disk

KILLED = """
import os, pathlib, sys
from edgespec.machine import disk

with disk.scratch_in(pathlib.Path(sys.argv[1]), ".job-") as folder:
    folder.mkdir()
    (folder / "half").touch()
    with disk.replacing(folder.with_name("chat.json"), ".job-"):
        os._exit(0)
"""


def test_the_next_run_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    (other_machines := tmp_path / ".job-00000000-999999999-00000000").touch()
    with disk.scratch_in(tmp_path, ".job-") as in_use:
        in_use.touch()
        subprocess.run([sys.executable, "-c", KILLED, tmp_path], check=True)
        assert len(list(tmp_path.iterdir())) == 4
        with disk.replacing(saved := tmp_path / "chat.json", ".job-"):
            pass
        assert set(tmp_path.iterdir()) == {other_machines, in_use, saved}


def test_a_signal_in_the_instant_of_making_the_file_leaves_nothing(tmp_path, monkeypatch):
    def make_and_stop(*arguments, make=os.open):
        monkeypatch.undo()
        os.close(make(*arguments))
        raise SystemExit

    monkeypatch.setattr(os, "open", make_and_stop)
    with pytest.raises(SystemExit), disk.replacing(tmp_path / "chat.json", ".job-"):
        pass
    assert not any(tmp_path.iterdir())


def test_another_machines_file_goes_once_it_is_old_and_any_path_under_a_lock(tmp_path):
    fresh, old, folder = (tmp_path / f".job-00000000-{number}-00000000" for number in (1, 2, 3))
    fresh.touch()
    old.touch()
    folder.mkdir()
    (users := tmp_path / ".job-notes").touch()
    for path in (old, folder, users):
        os.utime(path, (0, 0))
    disk.sweep(tmp_path, ".job-")
    assert set(tmp_path.iterdir()) == {fresh, folder, users}
    disk.sweep(tmp_path, ".job-", is_alone=True)
    assert not any(tmp_path.iterdir())
