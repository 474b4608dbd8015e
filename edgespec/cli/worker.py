"""edgespec worker"""

import ipaddress
from typing import TYPE_CHECKING

import click

from edgespec.cli import options, terminal
from edgespec.settings import Loading

if TYPE_CHECKING:
    from edgespec.llama.devices import Device


@click.command(epilog=options.examples("worker --host 192.168.1.20", "run big.gguf --rpc 192.168.1.20:50052"))
@click.option("--host", default="127.0.0.1", help="The IPv4 address to listen on.")
@click.option("--port", default=50052, type=click.IntRange(0, 65535), help="0 takes any free one.")
@options.threads
@options.verbose
def worker(host: str, port: int, threads: int | None) -> None:
    """Lend this machine's memory and processors to `edgespec run --rpc` on another.

    The protocol has no authentication and no encryption: whoever reaches the port can take over this process.
    """
    Loading(threads=threads)
    if not host:
        raise click.BadParameter("it is empty.", param_hint="--host")

    from edgespec.llama import rpc
    from edgespec.machine import cpu

    rpc.serve(host, port, threads or cpu.usable_cores(), announce)


def announce(address: str, port: int, devices: "list[Device]") -> None:
    if not ipaddress.ip_address(address).is_loopback:
        terminal.notify("The protocol has no authentication: whoever reaches this port can take over this process.")
    lent = ", ".join(device.description for device in devices)
    terminal.tell(f"Listening on {address}:{port} with {lent}. Ctrl-C stops it.", "")
