"""A model as llama.cpp understands it, checked without loading its weights."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llama_cpp

from edgespec.errors import EdgespecError
from edgespec.llama import devices, runtime
from edgespec.llama.files import blanks
from edgespec.llama.files.header import DAMAGED, TOO_NEW, Header
from edgespec.llama.files.purpose import check_generates
from edgespec.llama.files.verdicts import verdict_on
from edgespec.llama.heads import head_formats
from edgespec.llama.tokens.vocabulary import Vocabulary

# The ends of the names of tensors with which ggml aborts the process, if they have another type.
ONLY_F32 = (".ssm_a", ".shortconv.conv.weight", *(f".ssm_conv1d{part}.weight" for part in ("", "_q", "_k", "_v")))


def load_model(path: Path, params: Any, progress: Callable[[float], None] = lambda _: None) -> int:  # noqa: ANN401
    """Returns a llama_model, which the caller frees. `params` is a llama_model_params."""
    runtime.start()
    with runtime.native_call() as call:

        def go_on(share: float, _: object) -> bool:
            call.guarded(progress)(share)
            return not call.raised

        params.progress_callback = llama_cpp.llama_progress_callback(go_on)
        model: int | None = llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
        if model and call.raised:
            llama_cpp.llama_model_free(model)
    if model:
        return model
    reason = call.reason.removeprefix("error loading model: ")
    if "unknown model architecture" in reason or "unknown pre-tokenizer" in reason:
        remedy = TOO_NEW
    elif "allocate" in reason:
        remedy = "Free some memory, lower `Loading.gpu_layers`, or use a smaller model."
    else:
        remedy = DAMAGED
    raise EdgespecError(f"Cannot load {path}: {reason}. {remedy}")


class ModelFile(Header):
    def __init__(self, path: Path, may_be_head: bool = False) -> None:
        super().__init__(path)
        is_head = head_formats.is_head(self)
        if is_head and not may_be_head:
            raise EdgespecError(f"{path} is a head that drafts for another model. Run that one, with this as `draft`.")
        if is_head and (flaw := head_formats.flaw(self)):
            raise EdgespecError(f"{path} is a head that cannot run: {flaw}. Download or convert it again.")
        check_generates(self)
        if self.architecture == "clip" or self.metadata("general.type") in ("adapter", "imatrix"):
            raise self._wrong_kind("an addition to a model, and not one itself")
        if not is_head:  # some of a head's weights begin as zeros
            blanks.check(self)
        params = llama_cpp.llama_model_default_params()
        params.vocab_only, params.load_mtp = not self.tensors, is_head or head_formats.must_load_mtp(self)
        params.no_alloc, params.load_mode, params.use_extra_bufts = True, llama_cpp.LLAMA_LOAD_MODE_NONE, False
        params.devices = devices.as_list(())
        self.skeleton = load_model(self.path, params)  # a llama_model whose tensors have no memory
        try:
            has_encoder = llama_cpp.llama_model_has_encoder(self.skeleton) and not is_head
            if has_encoder or llama_cpp.llama_model_is_diffusion(self.skeleton):
                raise self._wrong_kind("an encoder or diffusion model")
            vocab = llama_cpp.llama_model_get_vocab(self.skeleton)
            if not llama_cpp.llama_vocab_type(vocab):
                raise self._wrong_kind("a model without a vocabulary")
            verdict = verdict_on(self.architecture)
            if self.tensors and not verdict.runs:
                raise EdgespecError(f"{path} cannot run ({self.architecture}): {verdict.cause}. Choose another model.")
            self._check_recurrent_types()
        except BaseException:
            self.close()
            raise
        self.vocabulary = Vocabulary(vocab, self.tokens)
        self.tool_template = self.metadata("tokenizer.chat_template.tool_use")  # for conversations that offer tools
        self.chat_template = self.metadata("tokenizer.chat_template") or self.tool_template

    def close(self) -> None:
        super().close()
        self.free_skeleton()

    def free_skeleton(self) -> None:
        """Its vocabulary goes with it. A large one takes 100 MB, which a loaded model's own can then use."""
        model, self.skeleton = self.skeleton, 0
        if model:
            llama_cpp.llama_model_free(model)

    def _check_recurrent_types(self) -> None:
        for name, tensor in self.tensors.items():
            if tensor.kind != "f32" and name.endswith(ONLY_F32):
                raise EdgespecError(
                    f"{self.path} cannot run: {name} is {tensor.kind}, and llama.cpp's recurrent layers need f32. "
                    "Convert the model with llama.cpp's own tools, or download another file of it."
                )

    def _wrong_kind(self, kind: str) -> EdgespecError:
        return EdgespecError(f"{self.path} is {kind} ({self.architecture}). Choose a chat or text-generation model.")
