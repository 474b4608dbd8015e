"""Puts another model behind a chat. Only one is in memory at a time."""

import functools
import os
from contextlib import suppress
from dataclasses import replace

from edgespec import EdgespecError, Loading, Message, PromptTooLongError, Sampling
from edgespec.chat.conversation import Conversation
from edgespec.cli import aborts, opening, options, terminal
from edgespec.cli.chat.rescue import rescue
from edgespec.cli.chat.state import Chat, Models
from edgespec.engine.loading.spec import ModelSpec
from edgespec.llama.files.purpose import purpose_of
from edgespec.store import model_settings, names
from edgespec.store.model_files import read_header

# Fields of Loading whose values fit only the model that they were given for.
OF_ONE_MODEL = "lora", "mmproj", "image_max_tokens", "chat_template"


def is_model(name: str) -> bool:
    """Whether it is on this machine, or can be pulled."""
    with suppress(EdgespecError):
        names.find(model_settings.of(name).runs)
        return True
    return False


def switch(chat: Chat, name: str) -> None:
    """If this raises, the chat has its model again, and nothing else has changed."""
    models, before = chat.known_models, chat.known_models.spec
    try:
        spec, left_out = spec_for(models, name, chat)
    finally:
        aborts.report(models.loading.rpc, functools.partial(rescue, chat))
    if (purpose := purpose_of(read_header(spec.target))) != "generation":
        raise EdgespecError(f"{name} is a model for {purpose}, and cannot chat. Choose another from /list.")
    sampling, conversation = sampling_for(chat, spec), conversation_for(chat, spec)
    chat.engine.close()
    try:
        chat.engine = opening.open_engine(spec)
        check(replace(chat, sampling=sampling, conversation=conversation), name)
    except BaseException:
        chat.engine.close()
        load_again(chat, before)
        raise
    has_new_system = conversation.system != chat.conversation.system
    models.spec, chat.sampling, chat.conversation, chat.last_reply = spec, sampling, conversation, None
    if left_out:
        terminal.notify(f"{name} runs without what was given for {models.first.label}: {', '.join(left_out)}.")
    if has_new_system:
        terminal.notify(f"The system prompt was {before.label}'s own. /system shows the one that is used now.")


def load_again(chat: Chat, spec: ModelSpec) -> None:
    try:
        chat.engine = opening.open_engine(spec)
    except EdgespecError as error:
        terminal.complain(f"{spec.label} could not be loaded again. {options.with_flags(error)}")
        terminal.tell("The conversation is still here. /model loads a model, and /save keeps it.", "")


def spec_for(models: Models, name: str, chat: Chat) -> tuple[ModelSpec, list[str]]:
    """With the flags that it does not get, because they were given for the first model."""
    loading, draft, left_out = models.loading, models.draft, []
    found = names.find(model_settings.of(name).runs)
    if not is_first(models, found):
        unfit = [field for field in OF_ONE_MODEL if getattr(loading, field) not in (None, getattr(Loading, field))]
        loading = replace(loading, **{field: getattr(Loading, field) for field in unfit})
        left_out = [f"`Loading.{field}`" for field in unfit] + ["--logit-bias"] * bool(models.logit_bias)
        if draft not in ("auto", "none"):
            draft, left_out = "auto", [*left_out, "--draft"]
    return opening.find_spec(name, draft, loading, chat.speculation, may_switch=True), left_out


def is_first(models: Models, path: os.PathLike[str] | None) -> bool:
    return bool(path and os.path.realpath(path) == os.path.realpath(models.first.target))


def sampling_for(chat: Chat, spec: ModelSpec) -> Sampling:
    """What the user has set stays. One model's own settings give way to the other's."""
    models = chat.known_models
    undone = {name: getattr(Sampling(), name) for name in models.spec.defaults.sampling if name not in chat.stated}
    biases = models.logit_bias if is_first(models, spec.target) else {}  # they are of token ids
    return spec.sampling(replace(chat.sampling, logit_bias=biases, **undone), chat.stated)


def conversation_for(chat: Chat, spec: ModelSpec) -> Conversation:
    """Likewise for the system prompt. A model with a longer context sees the old turns again."""
    conversation = Conversation(chat.conversation.messages)
    if "system_prompt" not in chat.stated and not chat.raw:
        conversation.system = next((message for message in spec.defaults.messages if message.role == "system"), None)
    return conversation


def check(chat: Chat, name: str) -> None:
    """Refuses a model that could not answer the next message."""
    messages = [*chat.conversation.messages, chat.question(["Hello"])]
    if any(message.images for message in messages) and not chat.sees:
        raise EdgespecError(f"{name} cannot see this chat's images. Choose a model that can, or /clear first.")
    chat.check(chat.speculation)
    with suppress(PromptTooLongError):
        chat.encode([Message("user", "Hello")])
