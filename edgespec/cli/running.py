"""edgespec ps and stop, which ask a running server."""

import json
from typing import Any

import click

from edgespec.cli import options, terminal
from edgespec.errors import EdgespecError, SettingsError

WAIT_SECONDS = 90  # a model may write its cached prefixes as it stops

server = options.group(
    click.option("--host", default="127.0.0.1", help="The server's address."),
    click.option("--port", default=8080, type=click.IntRange(1, 65535), help="Its port."),
    click.option("--api-key", envvar="EDGESPEC_API_KEY", show_envvar=True, metavar="KEY", help="Its key."),
)


def ask(host: str, port: int, api_key: str | None, route: str, body: object = None) -> dict[str, Any]:
    import httpx

    address = f"{f'[{host}]' if ':' in host else host}:{port}"
    if not (api_key or "").isascii():
        raise SettingsError("--api-key must be ASCII text.")
    try:
        with httpx.Client(trust_env=False, timeout=WAIT_SECONDS, headers={"x-api-key": api_key or ""}) as client:
            response = client.request("POST" if body else "GET", f"http://{address}{route}", json=body)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        remedy = "Start one with `edgespec serve`, or give its --host and --port."
        raise EdgespecError(f"No server answers at {address}: {error}. {remedy}") from error
    if response.status_code == 401:
        raise EdgespecError(f"The server at {address} needs its key. Give it with --api-key or EDGESPEC_API_KEY.")
    try:
        answer = dict(response.json())
        if "error" in answer:
            raise EdgespecError(answer["error"]["message"])
        answer["was_running" if body else "models"]
    except (ValueError, TypeError, KeyError) as error:
        raise EdgespecError(f"The server at {address} is not edgespec's. Give its --host and --port.") from error
    return answer


def time_left(model: dict[str, Any]) -> str:
    if model["state"] != "ready":
        return {"waiting": "waits for memory", "loading": f"loading, {model['progress']:.0%}"}.get(
            model["state"], "leaving"
        )
    if model["seconds_left"] is None:
        return "for ever"
    minutes, seconds = divmod(round(model["seconds_left"]), 60)
    return f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min {seconds} s"


@click.command(epilog=options.examples("ps", "ps --port 11434 --json"))
@server
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def ps(host: str, port: int, api_key: str | None, as_json: bool) -> None:
    """Show the models that the server has loaded.

    MEMORY is what each uses now, and what is set aside for it with a full context. SPEED is that of its latest reply.
    """
    from edgespec.machine.memory import in_words

    models = ask(host, port, api_key, "/running")["models"]
    if as_json:
        terminal.write(json.dumps(models) + "\n")
        return
    rows = [["NAME", "MEMORY", "CONTEXT", "DRAFT", "SPEED", "REQUESTS", "TIME LEFT"]]
    for model in models:
        memory = f"{in_words(model['memory_in_use'])} of {in_words(model['memory'])}"
        speed = f"{model['tokens_per_second']:.1f} tokens/s" if model["tokens_per_second"] else "-"
        context, draft = f"{model['context_size']:,}" if model["context_size"] else "-", model["draft"] or "-"
        rows.append([model["model"], memory, context, draft, speed, str(model["requests"]), time_left(model)])
    terminal.write(terminal.columns(rows) + "\n")


@click.command(epilog=options.examples("stop smollm2:1.7b"))
@click.argument("models", nargs=-1, required=True, shell_complete=options.complete_model)
@server
def stop(models: tuple[str, ...], host: str, port: int, api_key: str | None) -> None:
    """Unload models from the server. One that is answering finishes first."""
    for name in models:
        was_running = ask(host, port, api_key, "/models/unload", {"model": name})["was_running"]
        terminal.tell(f"Stopped {name}" if was_running else f"{name} was not running", "")
