import functools
import itertools
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
from tiny_models import write_model

from edgespec.engine import Engine
from edgespec.kernels.loader import Kernels
from edgespec.llama import runtime
from edgespec.llama.context import LlamaModel, Placement
from edgespec.llama.model_file import ModelFile
from edgespec.settings import Loading
from edgespec.store import catalog
from edgespec.store.pull import pull

STORE = catalog.home()  # real models are pulled here once, and kept
EDGESPEC = [sys.executable, "-m", "edgespec"]
# A shell starts background jobs with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def shared_home(tmp_path_factory):
    """For engines that serve several tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGESPEC_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Nothing else that a test does reaches the user's store."""
    monkeypatch.setenv("EDGESPEC_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def real():
    """The file of a catalog model."""

    @functools.cache
    def path_of(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("EDGESPEC_HOME", str(STORE))
            return pull(catalog.look_up(f"smollm2:{name}"), lambda *_: None)

    return path_of


@pytest.fixture
def tiny(tmp_path):
    """Writes a tiny model; see tiny_models.write_model."""
    numbers = itertools.count()
    return lambda *args, **options: write_model(tmp_path / f"tiny-{next(numbers)}.gguf", *args, **options)


@pytest.fixture
def kernels():
    found = runtime.start()
    if not isinstance(found, Kernels):
        assert not os.environ.get("CI"), found
        pytest.skip(str(found))
    return found


@pytest.fixture
def load():
    """Loads a LlamaModel for the length of a test."""
    with ExitStack() as stack:

        def load_model(path, kernels, context_size=512, threads=2, **options):
            with closing(ModelFile(path)) as file:
                placement = Placement(context_size, threads, kernels, **options)
                return stack.enter_context(closing(LlamaModel(file, placement)))

        yield load_model


@pytest.fixture
def notices():
    return []


@pytest.fixture
def engine(notices):
    """Opens an Engine for the length of a test."""
    with ExitStack() as stack:
        yield lambda target, draft=None, **loading: stack.enter_context(
            closing(Engine(target, draft, Loading(**loading), notices.append))
        )


@pytest.fixture
def cli():
    """Runs the edgespec command."""

    def run(*arguments, stdin=b"", **options):
        command = [*EDGESPEC, *map(str, arguments)]
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=600, **options)
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        return done

    return run
