"""Holds one target's drafters, and chooses among them for each request."""

from collections.abc import Callable, Sequence

from edgespec.decoding.round import Drafting
from edgespec.drafters import registry
from edgespec.drafters.base import Drafter
from edgespec.drafters.custom import Custom
from edgespec.drafters.forced import Forced
from edgespec.drafters.prediction import Prediction
from edgespec.errors import SettingsError
from edgespec.model import UNSALTED, CacheScope, Model
from edgespec.settings import Speculation, check_draft


def new_drafter(method: str) -> Drafter:
    """One without weights, which remembers no text."""
    drafter: Drafter = registry.METHODS[method].load_factory()()
    return drafter


class Speculator:
    def __init__(
        self,
        target: Model,
        target_name: str,
        loaded: Sequence[Drafter],
        is_end: Callable[[int], bool],
        notify: Callable[[str], None],
    ) -> None:
        """`loaded` are the drafters that have weights."""
        self._target, self._target_name, self._is_end, self._notify = target, target_name, is_end, notify
        self._told_off = False
        self.drafters: dict[str, Drafter] = {
            drafter.name: drafter for drafter in (*loaded, *map(new_drafter, registry.FREE))
        }

    def drafting(
        self,
        speculation: Speculation,
        constrained: bool = False,
        prediction: Sequence[int] = (),
        scope: CacheScope = UNSALTED,
    ) -> Drafting:
        """For one request."""
        drafters, length = self.chosen(speculation), speculation.draft_length
        if scope != UNSALTED:  # the accepted guesses would show what others have written
            drafters = [new_drafter(one.name) if one.name in registry.FREE else one for one in drafters]
        rollback = self._target.cache.max_rollback
        if prediction:
            drafters.insert(sum(bool(drafter.size) for drafter in drafters), Prediction(list(prediction)))
        if speculation.drafter:
            drafters.insert(0, Custom(speculation.drafter, self._target.vocab_size))
        if constrained and drafters:
            drafters.insert(0, Forced())
        if rollback == 0 and drafters and length != 0:
            if not self._told_off:
                self._notify(f"Speculation is off: the recurrent state of {self._target_name} cannot be rolled back.")
            drafters, self._told_off = [], True
        elif rollback and length and length > rollback:
            raise SettingsError(f"`draft_length` can be at most {rollback} for the recurrent {self._target_name}.")
        return Drafting(drafters, length, self._is_end, self._notify) if drafters and length != 0 else Drafting()

    def forget(self) -> None:
        for drafter in self.drafters.values():
            drafter.forget()

    def chosen(self, speculation: Speculation) -> list[Drafter]:
        costly = [name for name, drafter in self.drafters.items() if drafter.size]
        given = next((name for name in costly if name in registry.OF_A_DRAFT), None)
        check_draft(speculation, bool(given))
        names = [given if name == "draft" else name for name in speculation.methods or ()]
        if speculation.methods is None:
            # A fixed length with a draft means the textbook method.
            names = [*costly[:1]] if speculation.draft_length and costly else [*costly, *registry.WITHOUT_DRAFT]
        for name in names:
            if name == "mtp" and name not in self.drafters:
                raise SettingsError(
                    "`methods` mtp needs a model with layers for multi-token prediction, and no other head. "
                    "For such layers in a file of their own, use nextn."
                )
            if name not in self.drafters:
                raise SettingsError(f"`methods` {name} needs a draft of that kind, and this one is for {given}.")
        return [drafter for name, drafter in self.drafters.items() if name in names]
