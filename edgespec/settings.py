"""What a user can set. Each class checks its values once, when it is made.

An error names a field in backticks, and the command line shows its flag in that place.
"""

import math
import numbers
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import UnionType
from typing import Any, Protocol, runtime_checkable

from edgespec.drafters.registry import METHODS, OF_A_DRAFT
from edgespec.errors import SettingsError

MAX_DRAFT_LENGTH = 32
SECONDS_IN = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
MAX_IMAGE_TOKENS = 1 << 16
MAX_THREADS = 512  # ggml's limit
MAX_WORKERS = 16  # ggml's limit
MAX_LOGPROBS = 20
DEFAULT_CONTEXT = 4096  # it grows if memory allows
MAX_CONTEXT = 1 << 24
MAX_PARALLEL = 32
MAX_BREAKERS, LONGEST_BREAKER = 64, 40
TRAINED_KINDS = ("eagle", "medusa", "kangaroo", "distill")
RULES = ("auto", "rejection", "coupled")
KERNELS = ("auto", "stock")
CACHE_TYPES = ("f16", "q8_0")
# llama.cpp's samplers in their usual order, each with the settings that switch it off.
SAMPLERS: dict[str, dict[str, float]] = {
    "penalties": {"repeat_last_n": 0},
    "dry": {"dry_multiplier": 0},
    "top_n_sigma": {"top_n_sigma": -1},
    "top_k": {"top_k": 0},
    "typ_p": {"typical_p": 1},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
    "xtc": {"xtc_probability": 0},
    "temperature": {"temperature": 1},
    "infill": {},
}
# llama.cpp's usual types. Those left out need an importance matrix.
WEIGHT_TYPES = (
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0"),
    *("q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k"),
    *("iq3_s", "iq3_m", "iq4_nl", "iq4_xs", "mxfp4_moe", "f16", "bf16"),
)


def check_range(option: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and low <= value <= high and value != math.inf):
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise SettingsError(f"{option} must be {bounds}, not {value!r}.")


def check_count(option: str, value: int | None, low: int, high: float = math.inf) -> None:
    if value is not None and not isinstance(value, numbers.Integral):
        raise SettingsError(f"{option} must be a whole number, not {value!r}.")
    check_range(option, value, low, high)


def check_type(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        raise SettingsError(f"`{name}` must be {wanted}, not {type(value).__name__}.")


def check_function(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise SettingsError(f"`{name}` must be a function, not {type(value).__name__}.")


def freeze_texts(settings: object, name: str) -> None:
    """Makes a tuple of a field that was given as a list, or as one text."""
    if (value := getattr(settings, name)) is not None:
        texts = tuple(value) if isinstance(value, list | tuple) else (value,)
        if not all(isinstance(text, str) for text in texts):
            raise SettingsError(f"`{name}` must be a text or a list of texts, not {value!r}.")
        object.__setattr__(settings, name, texts)


def refuse_none(settings: "Sampling | Speculation | Loading", but: str = "") -> None:
    """Only a field whose default is None takes it, and the one that is named."""
    for entry in fields(settings):
        if getattr(settings, entry.name) is None and entry.default is not None and entry.name != but:
            raise SettingsError(f"`{entry.name}` cannot be None. Leave it out to get its default.")


def seconds_to_keep(given: object) -> float:
    """A `keep_alive` as Ollama takes it: seconds, or a text such as 10m or 1h30m. A negative one is for ever."""
    text = given.strip() if isinstance(given, str) else str(given)
    parts = re.findall(part := r"(\d{1,20}(?:\.\d*)?|\.\d+)(ns|us|µs|ms|s|m|h)", text[:64])
    if re.fullmatch(r"[-+]?\d{1,20}(\.\d*)?(e[-+]?\d{1,2})?", text):
        seconds = abs(float(text))
    elif len(text) <= 64 and re.fullmatch(f"[-+]?(?:{part})+", text):
        seconds = sum(float(number) * SECONDS_IN[unit] for number, unit in parts)
    else:
        raise SettingsError(f"`keep_alive` must be seconds, a time such as 10m or 1h30m, or -1, not {text[:64]!r}.")
    return math.inf if seconds and text.startswith("-") else seconds


def check_choice(option: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise SettingsError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


@runtime_checkable
class SchemaClass(Protocol):
    """A class of Pydantic's, or any with these two methods."""

    def model_json_schema(self) -> dict[str, Any]: ...

    def model_validate_json(self, json_data: str, /) -> object: ...


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What a reply says, and where it ends."""

    temperature: float = 0.8  # 0 is greedy
    top_k: int = 40  # 0 keeps every token
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    max_tokens: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # is added to these tokens' logits
    logprobs: int | None = None  # report each token's log-probability, with this many of the likeliest
    json_schema: Mapping[str, Any] | SchemaClass | None = None  # that the reply must follow
    grammar: str | None = None  # likewise, in GBNF
    repeat_last_n: int = 64  # tokens that the three penalties count; -1 is all
    ignore_eos: bool = False  # the model cannot end the reply
    min_tokens: int = 0  # the model cannot end the reply before it has this many
    # These are llama.cpp's samplers of the same names. Each is off at its default.
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64  # -1 is all
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")

    def __post_init__(self) -> None:
        refuse_none(self)
        freeze_texts(self, "stop")
        check_count("`logprobs`", self.logprobs, 0, MAX_LOGPROBS)
        check_type("logit_bias", self.logit_bias, Mapping, "a dictionary from token ids to numbers")
        check_type("grammar", self.grammar, str | None, "a text")
        for token, bias in self.logit_bias.items():
            if token is None or bias is None:
                raise SettingsError("`logit_bias` cannot hold None. Map token ids to numbers.")
            check_count("A token of `logit_bias`", token, 0)
            check_range("A bias of `logit_bias`", bias, -100, 100)
        if self.json_schema is not None and not isinstance(self.json_schema, dict | SchemaClass):
            raise SettingsError(f"`json_schema` must be an object, not {type(self.json_schema).__name__}.")
        if self.json_schema is not None and self.grammar is not None:
            raise SettingsError("A reply can follow a JSON schema or a grammar, but not both. Leave one of them out.")
        check_range("`temperature`", self.temperature, 0, 100)
        check_count("`top_k`", self.top_k, 0)
        check_range("`top_p`", self.top_p, 0, 1)
        check_range("`min_p`", self.min_p, 0, 1)
        check_range("`repeat_penalty`", self.repeat_penalty, 0.01, 100)
        check_range("`presence_penalty`", self.presence_penalty, -100, 100)
        check_range("`frequency_penalty`", self.frequency_penalty, -100, 100)
        check_count("`repeat_last_n`", self.repeat_last_n, -1)
        check_type("ignore_eos", self.ignore_eos, bool, "true or false")
        self._check_further_samplers()
        check_count("`seed`", self.seed, 0, 2**64 - 1)
        check_count("`max_tokens`", self.max_tokens, 1)
        check_count("`min_tokens`", self.min_tokens, 0, self.max_tokens or math.inf)
        if "" in self.stop:
            raise SettingsError("`stop` must not be empty: it would end every reply before it starts.")

    def _check_further_samplers(self) -> None:
        for name in ("typical_p", "xtc_probability", "xtc_threshold"):
            check_range(f"`{name}`", getattr(self, name), 0, 1)
        check_range("`top_n_sigma`", self.top_n_sigma, -1, 100)
        check_range("`dry_multiplier`", self.dry_multiplier, 0, 100)
        check_range("`dry_base`", self.dry_base, 1, 100)
        check_count("`dry_allowed_length`", self.dry_allowed_length, 1)
        check_count("`dry_penalty_last_n`", self.dry_penalty_last_n, -1)
        freeze_texts(self, "dry_sequence_breakers")
        check_range("The number of `dry_sequence_breakers`", len(self.dry_sequence_breakers), 0, MAX_BREAKERS)
        for breaker in self.dry_sequence_breakers:
            check_range("The length of each of `dry_sequence_breakers`", len(breaker), 1, LONGEST_BREAKER)


@dataclass(frozen=True, kw_only=True)
class CodeCompletion:
    """What editors ask of llama-server."""

    infill: bool = False  # llama.cpp's sampler of that name comes last
    least_indent: int = 0  # a line with less ends the reply
    patience: float | None = None  # seconds after the first token, from which the next new line ends the reply

    @property
    def limits_lines(self) -> bool:
        return bool(self.least_indent) or self.patience is not None


@dataclass(frozen=True, kw_only=True)
class Speculation:
    """How a reply is sped up. None of this changes what it says."""

    methods: Sequence[str] | None = None  # None is automatic; () is none of them
    draft_length: int | None = None  # None is automatic
    verify: str = "auto"
    prediction: str | None = None  # a text that the reply is expected to resemble
    drafter: Callable[[Sequence[int]], Sequence[int] | None] | None = None  # from the tokens so far to a guess

    def __post_init__(self) -> None:
        refuse_none(self)
        freeze_texts(self, "methods")
        for method in self.methods or ():
            check_choice("Each method of `methods`", method, tuple(METHODS))
        check_type("prediction", self.prediction, str | None, "a text")
        check_function("drafter", self.drafter)
        check_count("`draft_length`", self.draft_length, 0, MAX_DRAFT_LENGTH)
        check_choice("`verify`", self.verify, RULES)
        if self.methods == () and self.draft_length and not (self.drafter or self.prediction):
            raise SettingsError(f"`draft_length` {self.draft_length} contradicts `methods=()`. Leave one of them out.")
        if "lookahead" in (self.methods or ()) and self.draft_length is not None:
            raise SettingsError(
                "`methods` lookahead needs a tree, and `draft_length` makes a chain. Leave one of them out."
            )


def may_use_draft(speculation: Speculation) -> bool:
    return speculation.methods is None or any(method in OF_A_DRAFT for method in speculation.methods)


def check_draft(speculation: Speculation, present: bool) -> None:
    if speculation.methods and may_use_draft(speculation) and not present:
        raise SettingsError(
            f"`methods` {','.join(speculation.methods)} needs a draft model, and none is loaded. Give one with `draft`."
        )


def is_coupled(speculation: Speculation, sampling: Sampling) -> bool:
    """The planner merges and prunes its trees, which only the coupled rule allows."""
    if speculation.verify == "auto":
        return sampling.seed is not None or speculation.draft_length is None
    return speculation.verify == "coupled"


@dataclass(frozen=True, kw_only=True)
class Loading:
    """How the models are loaded. What is None is chosen to suit the machine; what is set is never changed."""

    context_size: int | None = None  # the model's own, as far as the memory allows; 0 is the model's own in any case
    threads: int | None = None  # one for each fast core that may be used
    kernels: str = "auto"
    cache_type: str | None = None  # f16; q8_0 takes half the memory, and changes the text
    gpu_layers: int | None = None  # as many as fit on the GPUs and workers; -1 is all
    draft_gpu_layers: int | None = None
    rpc: Sequence[str] = ()  # HOST:PORT of each worker
    mmap: bool = False  # leave the target's weights in their file
    chat_template: str | None = None  # Jinja source, in place of the model's own
    saved_cache_bytes: int = 0  # at most, for the caches of earlier conversations; and at most half the memory left
    parallel: int | None = None  # requests that run at once: 8, or fewer if memory is short
    cache_dir: str | os.PathLike[str] | None = None  # a folder in which prefixes outlast the process
    cache_dir_bytes: int = 8 << 30  # at most
    lora: Mapping[str | os.PathLike[str], float] | None = None  # the GGUF file of each adapter, with its scale
    mmproj: str | os.PathLike[str] | None = "auto"  # the projector with which it sees; None loads none
    image_max_tokens: int | None = None  # for a model whose images take more tokens the larger they are

    def __post_init__(self) -> None:
        refuse_none(self, but="mmproj")
        check_type("mmproj", self.mmproj, str | os.PathLike | None, 'a path, "auto" or None')
        check_count("`image_max_tokens`", self.image_max_tokens, 1, MAX_IMAGE_TOKENS)
        check_type("cache_dir", self.cache_dir, str | os.PathLike | None, "a path")
        check_type("lora", self.lora, Mapping | None, "a dictionary from paths to scales")
        for path, scale in (self.lora or {}).items():
            check_type("lora", path, str | os.PathLike, "a dictionary with paths as its keys")
            check_type("lora", scale, int | float, "a dictionary with numbers as its values")
            check_range("A scale of `lora`", scale, -100, 100)
        check_count("`cache_dir_bytes`", self.cache_dir_bytes, 1)
        freeze_texts(self, "rpc")
        check_type("chat_template", self.chat_template, str | None, "a text")
        check_count("`parallel`", self.parallel, 1, MAX_PARALLEL)
        check_count("`saved_cache_bytes`", self.saved_cache_bytes, 0)
        check_count("`context_size`", None if self.context_size == 0 else self.context_size, 2, MAX_CONTEXT)
        check_count("`threads`", self.threads, 1, MAX_THREADS)
        check_choice("`kernels`", self.kernels, KERNELS)
        if self.cache_type is not None:
            check_choice("`cache_type`", self.cache_type, CACHE_TYPES)
        check_count("`gpu_layers`", self.gpu_layers, -1, 100_000)
        check_count("`draft_gpu_layers`", self.draft_gpu_layers, -1, 100_000)
        check_range("The number of workers in `rpc`", len(self.rpc), 0, MAX_WORKERS)
        for worker in self.rpc:
            if not (match := re.fullmatch(r"[\w.-]+:(\d{1,5})", worker)) or not 0 < int(match[1]) < 65536:
                raise SettingsError(f"Each worker of `rpc` must be HOST:PORT, with a name or IPv4, not {worker!r}.")
        if self.rpc and self.gpu_layers == 0:
            raise SettingsError("`gpu_layers` 0 leaves no layers for the workers of `rpc`. Leave one of them out.")
