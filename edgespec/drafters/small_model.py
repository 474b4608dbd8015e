"""Makes the drafter of the method `draft`, which depends on the file's vocabulary."""

from contextlib import suppress

from edgespec.drafters.bridge import Bridge
from edgespec.drafters.draft_model import DraftModel
from edgespec.drafters.source import Loaded, Source
from edgespec.drafters.translation import Vocabularies
from edgespec.errors import EdgespecError
from edgespec.llama.tokens.token_table import TokenTable
from edgespec.llama.tokens.vocabulary_match import is_shared


def load(source: Source) -> Loaded:
    model = source.load_model()
    if is_shared(source.target_file, source.file):
        return Loaded(DraftModel(source.pool_of(model), source.target.vocab_size, source.size), model)
    template = None
    if text := source.file.metadata("tokenizer.chat_template"):
        with suppress(EdgespecError):  # it only loses some acceptance without
            template = model.vocabulary.template(text)
    vocabularies = Vocabularies(TokenTable(model.vocabulary), TokenTable(source.target.vocabulary))
    return Loaded(Bridge(source.pool_of(model), vocabularies, template, source.size), model)
