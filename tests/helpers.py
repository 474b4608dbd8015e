import numpy as np
from fakes import RestlessPlanner

from edgespec.engine.api import Engine
from edgespec.engine.core import EngineCore
from edgespec.engine.loading.loader import Models
from edgespec.message import Message
from edgespec.settings import Loading, Sampling, Speculation

PLAIN = Speculation(methods=())
AUTO = Speculation()
EIGHT = Speculation(draft_length=8)


class OpenEngine(Engine):
    """An engine with the product's defaults, which shows its insides.

    A tiny model's rounds are not worth planning, so AUTO soon stops guessing on one, unless the engine `always_plans`.
    Its planner then has made-up costs, so that what it guesses does not depend on how busy the machine is.
    """

    def __init__(self, target, draft=None, notify=print, always_plans=False, **loading):
        models = Models(target, draft, Loading(**loading), notify)
        if always_plans:
            models.planner = RestlessPlanner()
        super().__init__(core := EngineCore(models))
        self.core, self.models, self.vocabulary = core, models, models.vocabulary
        self.driver, self.scheduler = core._driver, core._driver.scheduler

    @property
    def slot(self):
        return only_slot(self.models.target)

    @property
    def draft_slot(self):
        return only_slot(self.models.draft)


def only_slot(model):
    assert len(model.slots) == 1, "a test that must know where a text is opens its engine with parallel=1"
    return model.slots[0]


def ask(engine, prompt, speculation=AUTO, temperature=0.0, **sampling):
    """The finished reply to a user's message, a list of messages, or a list of tokens."""
    if isinstance(prompt, str):
        prompt = [Message("user", prompt)]
    stream = engine.stream(prompt, Sampling(temperature=temperature, **sampling), speculation)
    assert "".join(chunk.text for chunk in stream) == stream.reply.text
    return stream.reply


def logit_error(logits, expected, quantile=0.9):
    """Relative, at a quantile of the positions: a rare one may flip to another expert."""
    return np.quantile(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1), quantile)


def check_refusal(done, status, *words):
    """One clear message, and no traceback."""
    assert done.returncode == status, done.stderr
    assert done.stdout == ""
    assert done.stderr.count("Error:") == 1 and "Traceback" not in done.stderr, done.stderr
    for word in words:
        assert word in done.stderr
