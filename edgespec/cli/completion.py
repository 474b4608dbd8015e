"""edgespec completion, and the answers to a shell that asks."""

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class, shell_complete

from edgespec.cli import options

VARIABLE = "_EDGESPEC_COMPLETE"  # in the environment, when a shell asks


@add_completion_class
class Bash(BashComplete):
    """Bash cuts a word at a colon, which most models' names have, and replaces only what follows the last."""

    _kept = 0  # characters of the last word

    def get_completion_args(self) -> tuple[list[str], str]:
        before, last = super().get_completion_args()
        words: list[str] = []
        for word in (*before, last):
            if words and (word == ":" or words[-1].endswith(":")):
                words[-1] += word
            else:
                words.append(word)
        self._kept = 0 if words[-1] == last != ":" else words[-1].rfind(":") + 1
        return words[:-1], words[-1]

    def format_completion(self, item: CompletionItem) -> str:
        return f"{item.type},{item.value[self._kept :]}"


def answer(root: click.Command, request: str) -> int:
    return shell_complete(root, {}, "edgespec", VARIABLE, request)


@click.command(
    epilog=options.examples(
        "edgespec completion bash >> ~/.bashrc",
        "edgespec completion zsh >> ~/.zshrc",
        "edgespec completion fish > ~/.config/fish/completions/edgespec.fish",
    )
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that has SHELL complete commands, flags and models' names."""
    answer(context.find_root().command, f"{shell}_source")
