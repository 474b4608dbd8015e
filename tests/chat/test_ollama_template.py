import json

import pytest

from edgespec.chat.go_template import UntranslatableError
from edgespec.chat.ollama_template import to_jinja
from edgespec.chat.options import ChatOptions
from edgespec.chat.template import ChatTemplate
from edgespec.errors import EdgespecError
from edgespec.message import Message, ToolCall

ROLES = {"s": "system", "u": "user", "a": "assistant"}
BY_TURNS = "{{ if .System }}S {{ .System }}\n{{ end }}U {{ .Prompt }}\nA   {{- .Response }}.\n"
AT_ONCE = """{{ with .System }}S {{ . }}
{{ end }}
{{- range $i, $_ := .Messages }}
{{- $last := eq (len (slice $.Messages $i)) 1 }}
{{- if eq .Role "system" }}{{ continue }}
{{- else if eq .Role "user" "tool" }}U {{ .Content }}
{{ if $last }}A{{ end }}
{{- else }}A{{ .Content }}{{ if not $last }}.
{{ end }}{{ end }}{{ end }}"""
WITH_TOOLS = """{{ range .Tools }}T {{ .Function }}
{{ end }}{{ range .Messages }}{{ .Role }}: {{ if .Content }}{{ .Content }}
{{- else }}{{ range .ToolCalls }}<call>{{ .Function.Name }} {{ .Function.Arguments }}</call>{{ end }}{{ end }}
{{ end }}"""


def render(source, messages, **options):
    if isinstance(messages, str):
        messages = [Message(ROLES[role], str(number)) for number, role in enumerate(messages)]
    return ChatTemplate(to_jinja(source), "", "", []).render(messages, ChatOptions(**options)).text


@pytest.mark.parametrize("source", [BY_TURNS, AT_ONCE], ids=["by turns", "at once"])
def test_both_kinds_of_template_get_the_conversation(source):
    assert render(source, "suau") == "S 0\nU 1\nA2.\nU 3\nA"
    assert render(source, "ssuu") == "S 0\n\n1\nU 2\n\n3\nA"
    assert render(source, "ua") == "U 0\nA1"
    assert render(source, "ua", continue_final_message=False).startswith("U 0\nA1.\n")
    assert render(source, "ua", continue_final_message=False).endswith("A")


def test_a_template_without_a_response_gets_one_at_its_end():
    assert render("Q{{ .Prompt }}A", "uau") == "Q0A1Q2A"


def test_the_last_turn_ends_at_the_first_use_of_the_response():
    assert render("{{ .Prompt }}>{{ if .Response }}({{ .Response }}){{ end }};", "uau") == "0>(1);2>"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('a {{- " b " -}} \n c {{/* "}} */}} {{- /* d */ -}} e {{-3}}', "a b c e -3"),
        ('{{ "}}\\t\\"\\u00e9" }}{{ `\\n{% "` }}{# {% #}', '}}\t"é\\n{% "{# {% #}'),
        ("{{ $n := 1 }}{{ if true }}{{ $n = 2 }}{{ $n := 3 }}{{ $n }}{{ end }}{{ $n }}", "32"),
        ('{{ $all := "" }}{{ range .Messages }}{{ $all = print $all .Content }}{{ end }}{{ $all }}', "012"),
        ("{{ range $m := .Messages }}{{ if eq $m.Content `1` }}{{ break }}{{ end }}{{ $m.Role }}{{ end }}", "user"),
        ("{{ range .Tools }}x{{ else }}{{ len .Messages }}{{ end }}{{ range .Messages }}{{ else }}x{{ end }}", "3"),
        (
            "{{ with .System }}x{{ else with $m := index .Messages 1 }}{{ .Role }}{{ $m.Content }}{{ end }}",
            "assistant1",
        ),
        ('{{ (index .Messages 0).Role | len | printf "%d%% %q %*s|" 5 "a" 3 }}', '5% "a"   4|'),
        (
            '{{ or "" "a" "b" }}{{ and 1 0 }} {{ not 0 }} {{ print 1 2 "c" 3 }} {{ slice "abcd" 1 3 }}',
            "a0 true 1 2c3 bc",
        ),
        ("{{ lt 1 1 }} {{ le 1 1 }} {{ gt 2 1 }} {{ ge 1 2 }} {{ ne 1 1 }}", "false true true false false"),
    ],
)
def test_the_language(source, text):
    assert render(source + "|{{ range .Messages }}{{ .Content }}{{ end }}", "uau") == text + "|012"


def test_reasoning_is_switched_and_shown():
    source = "{{ range .Messages }}{{ with .Thinking }}({{ . }}){{ end }}{{ .Content }}{{ end }}"
    source += "{{ .Think }}{{ .ThinkLevel }}"
    messages = [Message("user", "a"), Message("assistant", "b", reasoning_content="hm"), Message("user", "c")]
    assert render(source, messages, reasoning=False) == "a(hm)bcfalse"
    assert render(source, messages, reasoning_effort="low") == "a(hm)bctruelow"


@pytest.mark.parametrize("content", ["", "Let me see."])
def test_tools_are_listed_and_a_call_is_shown_even_after_content(content):
    tool = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
    call = Message("assistant", content, tool_calls=(ToolCall("1", "add", '{"a": 1}'),))
    text = render(WITH_TOOLS, [Message("user", "?"), call, Message("tool", "2", tool_call_id="1")], tools=[tool])
    listing, rest = text.split("\n", 1)
    assert json.loads(listing.removeprefix("T ")) == tool
    assert rest == f'user: ?\nassistant: {content}<call>add {{"a":1}}</call>\ntool: 2\n'


def test_a_message_stays_text():
    assert render(AT_ONCE, [Message("user", "{{ 7 * 7 }} {% x %} %s \0")]) == "U {{ 7 * 7 }} {% x %} %s \0\nA"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('{{ define "x" }}{{ end }}', '{{ define "x" }}'),
        ("{{ .Prompt | urlquery }}", "urlquery"),
        ("{{ .Colour }}", ".Colour"),
        ("{{ $unknown }}", "$unknown"),
        ("{{ (len .Prompt }}", "len"),
        ("{{ end }}", "end"),
        ("{{ else }}", "else"),
        ("{{ if .System }}", "without {{ end }}"),
        ("{{ .Prompt", "without }}"),
        ("{{ break }}", "no message"),
        ("Hello", "no message"),
    ],
)
def test_what_cannot_be_translated_is_named(source, cause):
    with pytest.raises(UntranslatableError) as raised:
        to_jinja(source)
    assert cause in str(raised.value)


def test_a_template_that_would_run_for_ever_is_stopped():
    source = "{{ range $.Messages }}" * 8 + "{{ .Content }}" + "{{ end }}" * 8
    with pytest.raises(EdgespecError, match="more steps"):
        render(source, "ua" * 20 + "u")
