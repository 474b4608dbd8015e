"""One context's use of our kernels, if it has them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from edgespec.kernels.recurrent import RecurrentLayers
from edgespec.kernels.shortlist import Shortlist
from edgespec.llama.placement import Placement


class Attached:
    """It must outlive the context."""

    def __init__(self, placement: Placement, vocab_size: int, is_encoder: bool = False) -> None:
        self._kernels = placement.kernels
        self._attachment = self._kernels.attachment(placement.threads, is_encoder) if self._kernels else None
        self.shortlist = Shortlist(vocab_size, placement.common_tokens or vocab_size)
        if self._attachment:
            self._attachment.may_round_cache = placement.may_round_cache
        if self._attachment and placement.common_tokens:
            self._attachment.common_groups = self.shortlist.common_groups
            self._attachment.wanted_groups = self.shortlist.flags.ctypes.data

    def loading(self) -> AbstractContextManager[None]:
        """Weights and contexts that are made inside it use the kernels."""
        return self._kernels.loading(self._attachment) if self._kernels and self._attachment else nullcontext()

    def follow(self, memory: int) -> None:
        """Lets attention add each text's cells in the order of their positions, wherever they lie in this KV cache."""
        if self._attachment:
            self._attachment.memory, self._attachment.states = memory, None

    def expect_grids(self) -> None:
        """Before the first pass: the cells of an image will share a position, and differ in row and column."""
        if self._attachment:
            self._attachment.has_grids = True

    def take_over_states(self, context: int, slots: int) -> RecurrentLayers | None:
        """In place of `follow`, for a context with recurrent layers and one sequence. None if that cannot be done."""
        if not (self._kernels and self._attachment and self._attachment.matrices):
            return None
        layers = RecurrentLayers(self._kernels, self._attachment)
        return layers if layers.take_over(context, slots) else None

    @contextmanager
    def only_filling_cache(self, is_so: bool) -> Iterator[None]:
        """A pass inside it, which must have no outputs, computes nothing but its keys and values."""
        if self._attachment:
            self._attachment.only_fills_cache = is_so
        try:
            yield
        finally:
            if self._attachment:
                self._attachment.only_fills_cache = False

    def share_weights_of(self, other: "Attached") -> None:
        """Only a context on our kernels can read packed weights, and it gets them only if it has some."""
        if self._attachment and other._attachment:
            self._attachment.matrices += other._attachment.matrices

    @property
    def name(self) -> str:
        """Of the instruction set, or "stock"."""
        in_use = self._attachment and self._attachment.matrices
        return self._kernels.chosen_set() if self._kernels and in_use else "stock"

    @property
    def ran_everything(self) -> bool:
        """Whether the last pass left nothing to ggml whose rounding may depend on its width."""
        return bool(self._attachment and self._attachment.matrices and not self._attachment.stock_operations)

    @property
    def stock_operation(self) -> str | None:
        """ggml's name for the first such operation, if there was one."""
        attachment = self._attachment
        return attachment.stock_operation.decode() if attachment and attachment.stock_operations else None

    @property
    def refused(self) -> bool:
        """Whether the model does something unknown with packed weights or a rounded KV cache. Its passes then fail."""
        return bool(self._attachment and self._attachment.refusals)

    @property
    def kept_order(self) -> bool:
        """Whether the last pass would have given the same results with its cells anywhere else in the KV cache."""
        return bool(self._attachment and not self._attachment.unordered_masks)
