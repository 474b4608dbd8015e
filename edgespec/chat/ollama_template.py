"""Turns the TEMPLATE of a Modelfile into a chat template, which gets a conversation as Ollama would give it.

scripts/check/ollama.py compares the prompts with Ollama's own. They differ on purpose in three ways. A system message
that the template would drop goes into a user's message. Reasoning that is switched off is closed, if the template opens
it anyway. Tools and calls are written as their whole JSON, with the keys in their own order.
"""

from edgespec.chat.abilities import Abilities
from edgespec.chat.go_template import PRELUDE, UntranslatableError, translate
from edgespec.chat.jinja import Jinja
from edgespec.errors import EdgespecError

OF_THE_ROOT = "System", "Prompt", "Response", "Suffix", "Messages", "Tools", "Think", "IsThinkSet", "ThinkLevel"
OF_MESSAGES = "Role", "Content", "Images", "ID", "Function", "Name", "Arguments"
OF_TOOLS = "Type", "Description", "Parameters", "Properties", "Required", "Enum"
FIELDS = {name: name.lower() for name in (*OF_THE_ROOT, *OF_MESSAGES, *OF_TOOLS)}
FIELDS |= {"Thinking": "reasoning_content", "ToolCalls": "tool_calls", "ToolName": "name", "ToolCallID": "tool_call_id"}
# Only those that a template uses are given to it, because edgespec reads in its source which variables it knows.
VARIABLES = {"Tools": "tools", "Think": "enable_thinking", "IsThinkSet": "true", "ThinkLevel": "reasoning_effort"}

# Ollama joins the messages in a row from one role. So does edgespec, for a template that refuses them.
NO_ROWS = (
    "{% for message in messages %}{% if not loop.changed(message.role) and message.role != 'tool' %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}"
)
# A template with .Messages is filled once. It would continue the assistant's last message, so a new turn is found by
# giving it one more, and cutting the text where that begins.
AT_ONCE = (
    "{% set system = messages|selectattr('role', '==', 'system')|join('\\n\\n', 'content') %}"
    "{% set is_new_turn = add_generation_prompt and messages[-1].role == 'assistant' %}"
    "{% set more = [dict(role='assistant', content='\\0')] if is_new_turn else [] %}"
    "{% set text = whole(dict(given, system=system, messages=messages + more)) %}"
    "{{ text.rsplit('\\0', 1)[0] if is_new_turn else text }}"
)
# Any other is filled for each turn, and the last turn ends with its response.
BY_TURNS = (
    "{% set go.turn = given %}{% for message in messages if message.role != 'tool' %}"
    "{% if message.role != 'assistant' and go.turn.response or message.role == 'system' and go.turn.prompt %}"
    "{{ whole(go.turn) }}{% set go.turn = given %}{% endif %}"
    "{% set key = dict(system='system', user='prompt', assistant='response')[message.role] %}"
    "{% set go.turn = dict(go.turn, **{key: message.content}) %}{% endfor %}"
    "{% if add_generation_prompt and go.turn.response %}{{ whole(go.turn) }}{% set go.turn = given %}{% endif %}"
    "{{ opening(go.turn) }}"
)


def to_jinja(source: str) -> str:
    """Raises UntranslatableError."""
    translation = translate(source, FIELDS, cut_at="Response")
    if not {"Messages", "Response"} & translation.used:
        translation = translate(source + "{{ .Response }}", FIELDS, cut_at="Response")
    used, macros = translation.used, {"whole": translation.whole}
    if "Messages" not in used:
        macros["opening"] = translation.opening
    given = ", ".join(f"{FIELDS[name]}={variable}" for name, variable in VARIABLES.items() if name in used)
    jinja = PRELUDE + "".join(f"{{% macro {name}(root) %}}{body}{{% endmacro %}}" for name, body in macros.items())
    jinja += f"{{% set given = dict({given}) %}}" + NO_ROWS + (AT_ONCE if "Messages" in used else BY_TURNS)
    try:
        if Abilities(Jinja(jinja, "", "")).shows_messages:
            return jinja
    except EdgespecError:
        pass
    raise UntranslatableError("it shows no message")
