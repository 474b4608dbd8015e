"""Ranks the models on this machine as drafts for a target."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from edgespec.errors import EdgespecError
from edgespec.store import published
from edgespec.store.draft_gains import gains_if
from edgespec.store.local import LocalModel
from edgespec.store.outlines import Outline, Outlines

LARGEST_SHARE = 0.5  # of the weights that a target's step reads
LEAST_GAIN = 1.25  # for a draft of another vocabulary, or a download. The free drafters give about this


class DraftSearch:
    def __init__(self, outlines: Outlines, models: Iterable[LocalModel], largest: float = float("inf")) -> None:
        """Files of more bytes than `largest` are not even read."""
        self._outlines = outlines
        self.files: dict[str, tuple[str, Outline]] = {}  # by its real path, the name and outline of each with weights
        self._beside: dict[str, list[LocalModel]] = {}  # by a model's real path, all those of its repository
        repositories: dict[str, list[LocalModel]] = defaultdict(list)
        for model in models:
            real = os.path.realpath(model.path)
            if model.repository:
                (beside := repositories[model.repository.lower()]).append(model)
                self._beside.setdefault(real, beside)
            with suppress(EdgespecError, OSError):
                is_wanted = real not in self.files and os.path.getsize(real) <= largest
                if is_wanted and (outline := outlines.of(model.path)) and outline.main_type:
                    self.files[real] = model.name, outline

    def candidates(self, target: Outline) -> Iterator[tuple[str, Path]]:
        """The files that fit and may pay, best first.

        Comparing vocabularies is slow. So a file is ranked twice, as if it had the target's and as if not, and which
        of the two holds is found out only when its turn comes.
        """
        small = [file for file in self.files.values() if file[1].size <= LARGEST_SHARE * target.sizes_read[0]]
        drafts, ranks = [draft for _, draft in small], []
        for is_shared in (True, False):
            for place, (draft, gain) in enumerate(zip(drafts, gains_if(target, drafts, is_shared), strict=True)):
                if is_shared or (draft.is_chat_model and not draft.is_head and gain >= LEAST_GAIN):
                    is_distilled = draft.record and draft.record.kind == "distill"  # and so better than its original
                    ranks.append((not is_distilled, -gain, place, is_shared))
        fingerprint = functools.cache(lambda: self._outlines.fingerprint(target))
        heads = functools.cache(lambda: self._published_heads(target))

        def fits(draft: Outline, is_shared: bool) -> bool:
            if draft.record and draft.record.target_fingerprint != fingerprint():
                return False
            # A published head does not say which model it is for, so it must come from the target's repository.
            if draft.is_head and not draft.record and not any(map(draft.path.samefile, heads())):
                return False
            if self._outlines.share_vocabulary(target, draft) != is_shared:
                return False
            return not (draft.is_head or draft.record) or self._outlines.match(target, draft)

        for _, _, place, is_shared in sorted(ranks):
            name, draft = small[place]
            with suppress(EdgespecError, OSError):
                if fits(draft, is_shared):
                    yield name, draft.path

    def _published_heads(self, target: Outline) -> list[Path]:
        return published.heads_beside(target.path, self._beside.get(os.path.realpath(target.path), []))
