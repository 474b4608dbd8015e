"""All that a front end says about one reply. The library, the command line and the server each build this."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from edgespec.chat.prompt import Prompt
from edgespec.engine.scoring import Scoring
from edgespec.errors import SettingsError
from edgespec.settings import CodeCompletion, Sampling, Speculation


@dataclass(frozen=True)
class EngineRequest:
    prompt: Prompt
    sampling: Sampling = field(default_factory=Sampling)
    speculation: Speculation = field(default_factory=Speculation)
    _: KW_ONLY
    code: CodeCompletion = field(default_factory=CodeCompletion)
    cache_salt: str = ""  # only requests with the same salt share prefixes
    reuses_cache: bool = True  # if not, all of its prompt is read
    scoring: Scoring | None = None  # of its prompt, into the reply's `prompt_logprobs`
    only_reads: bool = False  # its prompt, and writes no token
    on_reading: Callable[[int, int], None] | None = None  # hears how much of a long prompt is read, and its length
    # Is told the reply's length when the context is full, and may return a shorter prompt to go on from.
    make_room: Callable[[int], Prompt | None] | None = None

    def __post_init__(self) -> None:
        if self.code.infill and (self.sampling.json_schema is not None or self.sampling.grammar is not None):
            raise SettingsError("`samplers` has infill, which could break the schema or the grammar. Leave one out.")
