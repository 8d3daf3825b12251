"""`dask-scheduler` and `dask-worker`, which the newest Dask does not install."""

import sys
from contextlib import suppress

import click
import dask.config

from shuttle.errors import ShuttleError
from shuttle.failover.directory import is_cluster_name

_LOOPBACK = "127.0.0.1"


def scheduler() -> None:
    from distributed.cli.dask_scheduler import main

    main(with_dashboard_address(main, sys.argv[1:], 8787))


def worker() -> None:
    """Dask's own command, which also takes `zk://HOSTS/NAME` for the scheduler."""
    from distributed.cli.dask_worker import main

    args = with_dashboard_address(main, with_host(main, sys.argv[1:]), 0)
    address = _scheduler_address(_given(main, args))
    if not is_cluster_name(address) or "--help" in args:
        main(args)
        return
    from shuttle.cli.worker_supervisor import Supervisor

    try:
        main.make_context("dask-worker", [*args])  # a bad flag is refused now, not by each worker
        sys.exit(Supervisor(address, args).run())
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except ShuttleError as error:
        sys.exit(f"dask-worker: {error}")


def with_host(command: click.Command, args: list[str]) -> list[str]:
    """A worker's `args`, with the worker kept on loopback if its scheduler is there.

    Dask would give out a loopback address for it, yet listen on every interface.
    """
    given = _given(command, args)
    is_placed = given.keys() & {"host", "interface", "listen_address", "contact_address"}
    if is_placed or _host(_scheduler_address(given)) not in (_LOOPBACK, "localhost"):
        return args
    return ["--host", _LOOPBACK, *args]


def with_dashboard_address(command: click.Command, args: list[str], port: int) -> list[str]:
    """`args`, with the dashboard kept from those who cannot connect to the server itself.

    It has no login and shows logs and file names, yet Dask puts it on every interface.
    """
    from distributed.utils import get_ip_interface

    given = _given(command, args)
    if "dashboard_address" in given:
        return args
    own = given.get("host") or given.get("listen_address", "")
    peer = _scheduler_address(given) if command.name == "worker" else ""
    protocol = given.get("protocol") or dask.config.get("distributed.comm.default-scheme")
    has_tls = (
        any(url.startswith(("tls://", "wss://")) for url in (own, peer, f"{protocol}://"))
        or any(name.startswith("tls_") for name in given)
        or dask.config.get("distributed.comm.require-encryption")
    )
    host = _host(own)
    if not host and "interface" in given:
        with suppress(ValueError):  # Dask says what is wrong with it
            host = get_ip_interface(given["interface"].split(",")[0])
    if has_tls or ":" in host:  # Dask's flag takes no IPv6 address
        host = _LOOPBACK
    return ["--dashboard-address", f"{host}:{port}", *args]


def _given(command: click.Command, args: list[str]) -> dict[str, str]:
    context = click.Context(command, resilient_parsing=True, ignore_unknown_options=True)
    values, _, _ = command.make_parser(context).parse_args([*args])
    return {name: value for name, value in values.items() if isinstance(value, str)}


def _scheduler_address(given: dict[str, str]) -> str:
    configured = None if "scheduler_file" in given else dask.config.get("scheduler-address", None)
    return given.get("scheduler") or configured or ""


def _host(address: str) -> str:
    """Of `HOST`, `HOST:PORT` or a URL."""
    rest = address.rpartition("://")[2]
    return rest if rest.count(":") > 1 else rest.partition(":")[0]
