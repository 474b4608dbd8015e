"""Ranks the models on this machine as drafts for a target."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from edgespec.errors import EdgespecError
from edgespec.store import published
from edgespec.store.draft_gains import Prospects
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
                outline = outlines.of(model.path) if is_wanted else None
                if outline and outline.main_type and outline.purpose == "generation":
                    self.files[real] = model.name, outline
        self._named = list(self.files.values())
        drafts = [outline for _, outline in self._named]
        self._prospects, self._sizes = Prospects(drafts), np.array([draft.size for draft in drafts])
        self._can_read_text = np.array([draft.is_chat_model and not draft.is_head for draft in drafts], np.bool_)
        # A distilled draft is better than the model that it came from, which its record cannot show.
        self._is_distilled = np.array([bool(d.record and d.record.kind == "distill") for d in drafts], np.bool_)

    def candidates(self, target: Outline) -> Iterator[tuple[str, Path]]:
        """The files that fit and may pay, best first."""
        fingerprint = functools.cache(lambda: self._outlines.fingerprint(target))
        beside = self._beside.get(os.path.realpath(target.path), [])
        heads = functools.cache(lambda: published.heads_beside(target.path, beside))

        def fits(draft: Outline, shares_vocabulary: bool) -> bool:
            if draft.record and draft.record.target_fingerprint != fingerprint():
                return False
            # A published head does not say which model it is for, so it must come from the target's repository.
            if draft.is_head and not draft.record and not any(map(draft.path.samefile, heads())):
                return False
            if self._outlines.share_vocabulary(target, draft) != shares_vocabulary:
                return False
            return not (draft.is_head or draft.record) or self._outlines.match(target, draft)

        for place, shares_vocabulary in self._ranking(target):
            name, draft = self._named[place]
            try:
                if fits(draft, shares_vocabulary):
                    yield name, draft.path
            except (EdgespecError, OSError):
                continue

    def _ranking(self, target: Outline) -> Iterator[tuple[int, bool]]:
        """Each file's place, and whether it is taken to have the target's vocabulary.

        Comparing vocabularies is slow. So a file is ranked for both cases, and checked only when its turn comes.
        """
        related, foreign = (self._prospects.gains(target, shares_vocabulary) for shares_vocabulary in (True, False))
        is_small = self._sizes <= LARGEST_SHARE * target.sizes_read[0]
        places, is_foreign = np.nonzero(np.c_[is_small, is_small & self._can_read_text & (foreign >= LEAST_GAIN)])
        order = np.lexsort((-np.c_[related, foreign][places, is_foreign], ~self._is_distilled[places]))
        return zip(places[order].tolist(), (is_foreign[order] == 0).tolist(), strict=True)
