"""hf.co/OWNER/REPO[:QUANT], against a hub on loopback."""

import json
import os
import signal
import subprocess
import time

import pytest
from conftest import EDGESPEC
from helpers import check_refusal

from edgespec.store.hub_names import HubName, name_for

NAME = "hf.co/maker/tiny-GGUF"
FILES = [
    *("README.md", "mmproj-m-f16.gguf", "m-IQ4_XS.gguf", "m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m.q4_k_m.gguf"),
    *("m-UD-Q4_K_XL.gguf", "m-BF16.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        *((None, "m.q4_k_m.gguf"), ("q4_0", "m-Q4_0.gguf"), ("UD-Q4_K_XL", "m-UD-Q4_K_XL.gguf"), ("F16", None)),
        *(("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"), ("m-BF16.gguf", "m-BF16.gguf"), ("Q4_K", None), ("Q4_XS", None)),
    ],
)
def test_which_file_a_tag_means(tag, file):
    assert HubName("a/b", tag).choose(FILES) == file
    assert file is None or name_for("a/b", file, FILES).choose(FILES) == file


@pytest.fixture
def files(hub, tiny):
    first = tiny(seed=1, tensors_per_part=8)
    parts = sorted(first.parent.glob("*-of-*.gguf"))
    hub.repositories["maker/tiny-GGUF"] = files = {"tiny-Q4_K_M.gguf": tiny().read_bytes()}
    files |= {f"Q8_0/tiny-Q8_0{part.name[-20:]}": part.read_bytes() for part in parts}
    assert len(files) == 4
    return files


def stored(home):
    return {path.name: path.read_bytes() for path in (home / "models").rglob("*.gguf*")}


def test_a_split_model_is_pulled_run_offline_listed_and_removed(cli, hub, files, home, tiny):
    flags = "-p", "hi", "--temp", 0, "-n", 8
    whole = cli("run", tiny(seed=1), *flags).stdout
    assert cli("run", f"{NAME}:q8_0", *flags).stdout == whole
    assert cli("pull", "https://huggingface.co/maker/tiny-GGUF:Q4_K_M").stdout.endswith("tiny-Q4_K_M.gguf\n")
    hub.requests.clear()
    assert cli("run", f"{NAME}:Q8_0", *flags).stdout == whole and hub.requests == []
    listed = {row["name"]: row["size"] for row in json.loads(cli("list", "--json").stdout)}
    sizes = [len(data) for data in files.values()]
    assert listed == {f"{NAME}:Q4_K_M": sizes[0], f"{NAME}:Q8_0": sum(sizes[1:])}
    check_refusal(cli("rm", f"{NAME}:Q8_0", "other"), 1, "other is not in")
    assert len(stored(home)) == 4
    assert cli("rm", f"{NAME}:Q8_0").returncode == 0 and list(stored(home)) == ["tiny-Q4_K_M.gguf"]


def test_a_catalog_name_is_pulled_from_its_repository(cli, hub, tiny):
    hub.repositories["ggml-org/Qwen3-0.6B-GGUF"] = {
        "Qwen3-0.6B-Q8_0.gguf": tiny().read_bytes(),
        "Qwen3-0.6B-Q4_0.gguf": b"",
    }
    assert cli("pull", "qwen3:0.6b").stdout.endswith("Q8_0.gguf\n")
    assert [row["name"] for row in json.loads(cli("list", "--json").stdout)] == ["qwen3:0.6b"]
    assert cli("rm", "qwen3:0.6b").returncode == 0 and cli("list").stdout == ""


def stop_halfway(hub, home, how):
    hub.stalls = ".gguf"
    with subprocess.Popen([*EDGESPEC, "pull", NAME], stderr=subprocess.PIPE) as process:
        assert hub.stalled.wait(60)
        while not any(stored(home).values()):
            time.sleep(0.02)
        process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    hub.stalls = None
    ((name, start),) = stored(home).items()
    assert name.endswith(".part")
    return len(start)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_download_goes_on_where_it_was(cli, hub, files, home, how):
    done = stop_halfway(hub, home, how)
    assert cli("list").stdout == "" and cli("pull", NAME).returncode == 0
    ranges = [wanted for _, _, wanted in hub.requests if wanted]
    assert ranges[-1] == f"bytes={done}-" and stored(home) == {"tiny-Q4_K_M.gguf": files["tiny-Q4_K_M.gguf"]}


def test_a_file_that_changed_meanwhile_starts_again(cli, hub, files, home):
    stop_halfway(hub, home, signal.SIGINT)
    files["tiny-Q4_K_M.gguf"] = files["tiny-Q4_K_M.gguf"][::-1]
    assert cli("pull", NAME).returncode == 0 and stored(home) == {"tiny-Q4_K_M.gguf": files["tiny-Q4_K_M.gguf"]}


def test_rm_clears_an_unfinished_download(cli, hub, files, home):
    stop_halfway(hub, home, signal.SIGINT)
    assert cli("rm", NAME).returncode == 0 and stored(home) == {}


def test_a_connection_that_keeps_breaking_gets_there(cli, hub, files, home):
    hub.hangs_up_after = 300_000
    assert cli("pull", NAME).returncode == 0 and stored(home) == {"tiny-Q4_K_M.gguf": files["tiny-Q4_K_M.gguf"]}


def test_a_damaged_download_is_not_kept(cli, hub, files, home):
    hub.damages = True
    check_refusal(cli("pull", NAME), 1, "damaged")
    assert stored(home) == {}


def test_gated_missing_and_offline(cli, hub, files):
    hub.repositories["maker/tiny"] = {"model.safetensors": b""}
    check_refusal(cli("pull", "hf.co/maker/tiny"), 1, "no GGUF model")
    check_refusal(cli("pull", "hf.co/maker/absent"), 1, "no repository maker/absent", "private")
    check_refusal(cli("pull", f"{NAME}:Q2_K"), 1, "no Q2_K", "Q4_K_M, Q8_0")
    check_refusal(cli("pull", "hf.co/../tiny"), 1, "hf.co/OWNER/REPO")
    check_refusal(cli("pull", NAME, env=os.environ | {"HF_HUB_OFFLINE": "1"}), 1, "HF_HUB_OFFLINE", "edgespec list")
    hub.refusals["maker/tiny-GGUF"], hub.token = (401, "GatedRepo"), "hf_for_this_test"
    check_refusal(cli("pull", NAME), 1, "gated", "HF_TOKEN")
    assert cli("pull", NAME, env=os.environ | {"HF_TOKEN": hub.token}).returncode == 0
    hub.shutdown()
    hub.server_close()
    check_refusal(cli("pull", f"{NAME}:Q8_0"), 1, "Cannot reach")
