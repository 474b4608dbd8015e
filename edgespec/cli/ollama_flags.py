"""What becomes of each command and flag of Ollama's command line that edgespec has no namesake for."""

from edgespec.chat.options import EFFORTS
from edgespec.cli.llama_flags import each

Flag = tuple[str, str | None]  # with its value

COMMANDS = {"ls": "list", "show": "inspect"}
COMMAND_REMEDIES = each(
    {
        "create cp": "Give a model another name, and settings of its own, in models.toml. See docs/all-models.md.",
        "push": "`edgespec list --json` gives each model's file, which `hf upload` puts on the hub.",
        "signin signout": "For a private or gated repository, run `hf auth login` or set HF_TOKEN.",
        "launch": "Start `edgespec serve`, and point the app at it. See docs/clients.md.",
    }
)

# Its flags that take no value take one of these after an equals sign.
BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
SWITCHES = "--hidethinking", "--verbose", "--truncate"  # which some of our commands have too
RENAMED = {"--keepalive": "--keep-alive"}
# By our commands that take them. A notice names them.
WITHOUT_EFFECT = {"run": ("--nowordwrap", "--insecure", "--keepalive"), "pull": ("--insecure",)}
WITH_A_VALUE = ("--keepalive",)
REMEDIES = {
    "run": each(
        {
            "--dimensions --truncate": "It is for an embedding model. Run that with `edgespec embed`, which has it.",
            "--experimental --experimental-websearch --experimental-yolo": (
                "The chat runs no tools. Point an agent at `edgespec serve`, or give tools to the library."
            ),
            "--width --height --steps --negative": "edgespec makes no images. Leave it out.",
        }
    ),
    "inspect": {
        "--modelfile": "edgespec keeps a model's settings in models.toml. Use --parameters, --system or --template."
    },
}
THINKING = "true", "false", *EFFORTS


def for_think(value: str | None) -> Flag:
    """Raises ValueError."""
    if (word := (value or "true").lower()) not in THINKING:
        raise ValueError(f"--think takes one of {', '.join(THINKING)}, not {value!r}.")
    return ("--reasoning-effort", word) if word in EFFORTS else ("--reasoning", word)


def for_format(value: str) -> Flag:
    """Likewise."""
    if value.lower() != "json" and not value.lstrip().startswith("{"):
        raise ValueError(f"--format takes json or a JSON schema, not {value!r}. For a file, use --json-schema-file.")
    return "--json-schema", '{"type": "object"}' if value.lower() == "json" else value
