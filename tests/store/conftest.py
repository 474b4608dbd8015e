"""Most of a launch is the import of the hub's library. So here it is pointed at the mock, and runs in this process."""

import io
import os
import subprocess
import sys

import pytest
import warm_python
from huggingface_hub import constants, hf_api

from edgespec.cli import aborts
from edgespec.cli.main import exit_status


@pytest.fixture
def user_home(user_home, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(user_home / ".cache/huggingface/hub"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(user_home / ".cache/huggingface/token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(sys, "executable", warm_python.PYTHON)  # for quantising, and for trials of drafts
    return user_home


@pytest.fixture
def hub(hub, monkeypatch):
    address = os.environ["HF_ENDPOINT"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    return hub


@pytest.fixture
def cli(cli, user_home, capsys, monkeypatch):
    """Launches only a command that is given options for its process."""
    monkeypatch.setattr(aborts, "report", lambda *_: None)  # it would hold for the rest of this process

    def run(*arguments, **options):
        if options:
            return cli(*arguments, **options)
        capsys.readouterr()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["edgespec", *map(str, arguments)])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
            return subprocess.CompletedProcess(arguments, exit_status(), *capsys.readouterr())

    return run
