"""Makes a request's sampler, from its settings and the form of its reply."""

import functools
from collections.abc import Iterator

from edgespec.chat.constraint import constraint_of
from edgespec.chat.reply_form import ReplyForm
from edgespec.engine.engine_request import EngineRequest
from edgespec.engine.loading.loader import Models
from edgespec.sampling import infill
from edgespec.sampling.escapes import without_stray_escapes
from edgespec.sampling.grammar import reply_schema
from edgespec.sampling.sampler import Sampler
from edgespec.settings import Sampling, check_range, is_coupled


def sampler_for(models: Models, request: EngineRequest) -> Sampler:
    sampling, form = request.sampling, request.prompt.form
    vocabulary, last_step = models.vocabulary, None
    check_range("A token of `logit_bias`", max(sampling.logit_bias, default=0), 0, vocabulary.size - 1)
    constraint = constraint_of(sampling, form, vocabulary)
    for notice in notices_for(sampling, form):
        models.notify_once(notice)
    if request.code.infill:
        last_step = functools.partial(
            infill.narrow, piece=vocabulary.piece, is_end=vocabulary.is_end, end_of_turn=vocabulary.end_of_turn
        )
    breakers = vocabulary.breakers(tuple(sampling.dry_sequence_breakers)) if sampling.dry_multiplier else None
    banned = vocabulary.suppressed + (vocabulary.ends if sampling.ignore_eos else [])
    narrow_mask = None
    if sampling.json_schema is not None or (form and form.tool_names):
        narrow_mask = functools.partial(without_stray_escapes, backslashes=list(vocabulary.breakers(("\\",))))
    coupled = is_coupled(request.speculation, sampling)
    return Sampler(sampling, coupled, constraint, banned, last_step, breakers, vocabulary.ends, narrow_mask)


def notices_for(sampling: Sampling, form: ReplyForm | None) -> Iterator[str]:
    yield from form.notices if form else ()
    for tool in form.options.callable_tools if form and form.formats else ():
        if left_out := "; ".join(tool.compiled.left_out):
            yield f"Calls of {tool.name} follow its schema, except for this: {left_out[:300]}"
    if sampling.json_schema is not None and (left_out := "; ".join(reply_schema(sampling).left_out)):
        yield (
            f"The grammar holds a reply to its schema, except for this: {left_out[:300]}. "
            "A finished reply that is not valid is an error."
        )
