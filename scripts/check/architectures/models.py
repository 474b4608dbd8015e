"""The architectures of the pinned llama.cpp, and a tiny model of each."""

import hashlib
import os
import subprocess
from pathlib import Path

import llama_cpp

from edgespec.errors import EdgespecError
from edgespec.llama import runtime
from scripts.llama_source import CACHE, pinned_version, run, source_folder

WRITER = Path(__file__).with_name("write_model.cpp")
APART = {  # those that write no text by themselves
    "Encoders, for embeddings, ranks or choices": """
        bert clef eurobert gemma-embedding gemma-embedding2 jina-bert-v2 jina-bert-v3 llama-embed modern-bert neo-bert
        nomic-bert nomic-bert-moe t5encoder vllm-decision2
        """,
    "Diffusion models, which fill in a block of tokens at once": "dream llada llada-moe rnd1",
    "Parts of models that make or follow sound": "kokoro moshi pockettts qwen3tts tiny-voca wavtokenizer-dec zonos3",
    "Heads that draft for another model, and are given as `--draft`": "dflash eagle3 gemma4-assistant",
    "Names for which llama.cpp has no language model": "clip gptj",
}

# So that a short text outgrows what an indexer chooses, and each token takes only some of the experts.
SETTINGS = {"attention.indexer.top_k": "16", "context_length": "4096"}
EXPERTS = {"expert_count": "4"}
RWKV_7 = {f"attention.{part}_lora_rank": "32" for part in ("decay", "iclr", "value_residual_mix", "gate")}
LATENT = """
    bailingmoe3 deepseek2 deepseek32 dots3note glm-dsa hy_v4 kimi-k3 kimi-k31 kimi-linear mistral-large4 mistral4
    xing4_0
    """
OWN_SETTINGS = {  # that test-llama-archs lacks, or that must stay as it has them
    # With its one head, a matrix of latent attention would have no slices.
    **{name: {"attention.head_count": "2"} for name in LATENT.split()},
    "arwkv7": RWKV_7 | {"token_shift_count": "1"},
    "beam": {"expert_count": "8"},
    "chameleon": {"vocab_size": "10240"},
    "deepseek2-ocr": EXPERTS
    | {"expert_used_count": "2", "expert_shared_count": "1", "expert_feed_forward_length": "128"},
    # Its router rounds the mean of the adapters that a text names. With both in the text, that is often a tie.
    "graniteswitch": {"adapters.count": "2", "adapters.lora_rank": "32"}
    | {"adapters.token_ids_activate": "100,6", "adapters.token_ids_substitute": "7,8"},
    "plm": {"attention.key_length": "192", "attention.value_length": "128", "rope.dimension_count": "64"},
    "rwkv6": {"token_shift_count": "2"},
    "rwkv6qwen2": {"token_shift_count": "1"},
    "rwkv7": RWKV_7 | {"token_shift_count": "2"},
}


def build_writer() -> Path:
    """Against the libraries that edgespec itself loads."""
    key = hashlib.sha256(WRITER.read_bytes() + os.fsencode(runtime.FOLDER)).hexdigest()[:12]
    if not (program := CACHE / f"write-model-{pinned_version()}-{key}").exists():
        source, unfinished = source_folder(), CACHE / f"write-model-{os.getpid()}"
        includes = [f"-I{source / folder}" for folder in ("", "common", "include", "ggml/include", "vendor")]
        libraries = [f"-L{runtime.FOLDER}", f"-Wl,-rpath,{runtime.FOLDER}", "-lllama", "-lggml", "-lggml-base"]
        run("c++", "-std=c++17", "-O1", "-w", *includes, WRITER, *libraries, "-o", unfinished)
        unfinished.rename(program)
    return program


def text_architectures(writer: Path) -> dict[str, list[str]]:
    """Each with its variants: dense, with experts, or both."""
    lines = subprocess.run([writer], capture_output=True, text=True, check=True).stdout.splitlines()
    apart = " ".join(APART.values()).split()
    return {name: variants for name, *variants in map(str.split, lines) if name not in apart}


def write(writer: Path, name: str, variant: str, folder: Path, changes: dict[str, str] | None = None) -> Path:
    """With weights of F32. `changes` are further settings, without the architecture's name in front."""
    path = folder / f"{name}-{variant}.gguf"
    settings = SETTINGS | (EXPERTS if variant == "moe" else {}) | OWN_SETTINGS.get(name, {}) | (changes or {})
    command = [str(writer), name, variant, str(path), *map("=".join, settings.items())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise EdgespecError(done.stderr.partition("\n")[0])
    return path


def quantized(path: Path) -> Path:
    """A copy in Q4_0, by llama.cpp's own rules for which tensors take which type."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0, 1
    target = path.with_suffix(".q4_0.gguf")
    with runtime.native_call() as call:
        status = llama_cpp.llama_model_quantize(os.fsencode(path), os.fsencode(target), params)
    if status:
        raise EdgespecError(f"llama.cpp cannot quantise it: {call.reason}")
    return target
