"""edgespec serve"""

import dataclasses
import ipaddress
import sys
from contextlib import ExitStack
from typing import Any

import click

from edgespec import EdgespecError, Loading, SettingsError
from edgespec.cli import embedding_models, flag_values, opening, options, terminal
from edgespec.settings import check_range

CACHE_RAM = 1024  # MiB, and at most half the memory that the models leave
MAX_QUEUE = 512


@click.command(
    epilog=options.examples(
        "serve smollm2:1.7b --draft smollm2:135m",
        "EDGESPEC_API_KEY=secret edgespec serve model.gguf --host 0.0.0.0",
    )
)
@options.model
@options.draft
@click.option(
    "-a",
    "--alias",
    metavar="NAME",
    callback=flag_values.check_text,
    help="The model's name in replies.  [default: MODEL]",
)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", default=8080, type=click.IntRange(0, 65535), help="0 takes any free one.")
@click.option("--api-key", envvar="EDGESPEC_API_KEY", show_envvar=True, metavar="KEY", help="Requests must have this.")
@click.option("--allow-host", "hosts", multiple=True, metavar="NAME", help="Answer to this name too. Repeatable.")
@click.option(
    "--allow-origin", "origins", multiple=True, metavar="URL", help="Let this web site's pages call. Repeatable."
)
@options.parallel
@click.option(
    "--client-timeout",
    default=30.0,
    metavar="SECONDS",
    help="Drop a client that stops sending or reading for this long.",
)
@click.option("--max-queue", default=MAX_QUEUE, help="Requests that may wait; any more get 429.")
@click.option(
    "--cache-ram",
    default=CACHE_RAM,
    metavar="MIB",
    help="At most this much for earlier conversations' caches; -1 is no limit but the memory.",
)
@options.cache_dir
@options.idle_prefill
@options.constraints
@options.reasoning
@options.reasoning_format
@options.generation
@embedding_models.pooling
@embedding_models.truncate
@click.option("--embeddings", "--embedding", "embeds", is_flag=True, hidden=True)  # llama-server needs these two
@click.option("--reranking", "--rerank", "reranks", is_flag=True, hidden=True)
@options.verbose
def serve(**flags: Any) -> None:  # noqa: ANN401 - click passes the flags by name
    """Serve MODEL with the APIs of OpenAI, Anthropic and llama-server.

    An embedding model answers /v1/embeddings, and a reranker /v1/rerank.
    The flags for sampling and reasoning say what a request gets where it does not say otherwise.
    llama-server's flags, such as -m, -hf and -ctk, are taken too.
    """
    check_range("--max-queue", flags["max_queue"], 0)
    check_range("--client-timeout", flags["client_timeout"], 0.1)
    check_range("--cache-ram", flags["cache_ram"], -1)
    cache_bytes = sys.maxsize if flags["cache_ram"] == -1 else flags["cache_ram"] << 20
    loading = dataclasses.replace(options.settings_from(Loading, flags), saved_cache_bytes=cache_bytes)
    settings = opening.request_settings(flags)
    for option, value in (("--api-key", flags["api_key"]), ("--host", flags["host"])):
        if value is not None and not (value and value.isascii() and value.isprintable() and value == value.strip()):
            raise SettingsError(f"{option} must be ASCII text, not empty and with no space around it.")
    try:
        from edgespec.server.web import app, encoding, guards, jobs, listening, metrics, open_requests
    except ModuleNotFoundError as error:
        raise EdgespecError(
            "The server needs its extra. Install it: pip install fastapi uvicorn llguidance prometheus-client"
        ) from error

    listening.allow_connections(flags["max_queue"])
    with listening.listen(flags["host"], flags["port"]) as socket, ExitStack() as model:
        address, port = socket.getsockname()[:2]
        exposed = not ipaddress.ip_address(address).is_loopback
        if exposed and not flags["api_key"]:
            terminal.notify(f"There is no --api-key, so whoever can reach {address}:{port} can use this server.")
        origins = tuple(origin.rstrip("/") for origin in flags["origins"])
        access = guards.Access(flags["api_key"], (flags["host"], *flags["hosts"]), origins, exposed)
        spec = opening.find_spec(flags["model"], flags["draft"], loading, settings.speculation)
        if embedding_models.is_asked_for(spec, flags):
            encoder = model.enter_context(embedding_models.open_service(spec, flags))
            queue = open_requests.OpenRequests(encoding.PARALLEL, flags["max_queue"])
            routes, served = (
                app.make_embedding_app(encoder, queue, access),
                f"{encoder.name} for {encoder.core.purpose}",
            )
        else:
            service = model.enter_context(opening.open_service(spec, flags, settings))
            prefill = None if flags["no_idle_prefill"] else service.engine.idle_prefill
            queue = jobs.Jobs(service.engine.parallel, flags["max_queue"], metrics.Metrics(service.engine), prefill)
            routes, served = app.make_app(service, queue, access), f"{service.name} with --parallel {queue.parallel}"
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        terminal.tell(f"Serving {served} at {url}", "")
        listening.Server(routes, queue, flags["client_timeout"]).run([socket])
