"""The commands that look at a running cluster: `shuttle status`, `jobs` and `workers`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import TYPE_CHECKING, Any

import click

from shuttle.cli.help import subcommand
from shuttle.cli.job_options import report_option, scheduler_option
from shuttle.cli.reporting import Reporting, as_json, error_as_dict
from shuttle.errors import ClusterError, UsageError
from shuttle.jobs.messages import Ending, JobStatus
from shuttle.session.progress import ask_master, progress_bar
from shuttle.settings.caller import configured
from shuttle.sizes import format_size

if TYPE_CHECKING:
    from shuttle.session.connection import MasterConnection
    from shuttle.shuffle.metrics import WorkerStatus


def named_scheduler(given: str | None) -> str | None:
    """The scheduler of `--scheduler`, or else of Dask's config."""
    return given or configured("scheduler-address") or None


@contextmanager
def reach_master(given: str | None) -> Iterator[MasterConnection]:
    """The job master of the named scheduler. This installs nothing there."""
    address = named_scheduler(given)
    if address is None:
        raise UsageError("name a cluster with --scheduler ADDRESS")
    from shuttle.rpc import UnknownEndpointError
    from shuttle.session.connection import connect_to_master

    with connect_to_master(address) as line:
        try:
            yield line
        except UnknownEndpointError:
            raise ClusterError(f"shuttle is not running on the scheduler at {address}") from None


def print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        click.echo(line.rstrip().encode(errors="surrogateescape"))


_json_option = click.option("--json", "as_data", is_flag=True, help="Print JSON, for programs.")


@subcommand(
    "jobs",
    examples=[
        "shuttle jobs --scheduler tcp://master:8786",
        "shuttle jobs wait sort-15ee3277-a1859590 --report report.json",
        "shuttle jobs --json",
    ],
)
@click.argument("action", type=click.Choice(["list", "show", "wait", "cancel"]), default="list")
@click.argument("job", required=False)
@scheduler_option
@_json_option
@report_option
def jobs(
    action: str, job: str | None, scheduler: str | None, as_data: bool, report: str | None
) -> None:
    """List a cluster's jobs, or show, wait for or cancel one.

    `wait` fails if the job does. Interrupting it leaves the job running.
    """
    (reporting := Reporting(path=report)).begin()
    if action == "list" and (job or report):
        raise UsageError("`shuttle jobs list` takes no job and no --report")
    if action != "list" and job is None:
        raise UsageError(f"name the job to {action}; `shuttle jobs` lists them")
    if as_data and report == "-":
        raise UsageError("--json and --report - would both print the job; give one of them")
    with reach_master(scheduler) as master:
        if job is None:
            listed = master.ask_sync("jobs")
            if as_data:
                click.echo(as_json([*map(_job, listed)]))
            else:
                print_jobs(listed)
            return
        with progress_bar(lambda: ask_master(master, job)):
            ending: Ending = master.ask_sync(action, job)
    status = ending.status
    reporting.write(ending.report, status.error, status.outcome)
    if as_data:
        click.echo(as_json(_job(status) | {"report": ending.report.as_dict()}))
    if action == "wait":
        ending.unless_failed()
    if not as_data and report != "-":
        print_jobs([status])
        if action == "show":
            click.echo(f"\n{ending.report}" + (f"\n\n{status.error}" if status.error else ""))


def _job(status: JobStatus) -> dict[str, Any]:
    found = {field.name: getattr(status, field.name) for field in fields(status)}
    progress = status.progress and asdict(status.progress)
    error = error_as_dict(status.error)
    return found | {"state": status.outcome, "progress": progress, "error": error}


def print_jobs(jobs: list[JobStatus]) -> None:
    rows: list[tuple[str, ...]] = [("JOB", "STATE", "SECONDS", "PROGRESS", "OUTPUT")]
    for job in jobs:
        state = "detached" if job.state == "running" and job.detached else job.outcome
        progress = f"{job.progress.stage}: {job.progress}" if job.progress else "-"
        rows.append((job.job, state, f"{job.seconds:.1f}", progress, job.target))
    print_table(rows)


@subcommand(
    "status", examples=["shuttle status --scheduler tcp://master:8786", "shuttle status --json"]
)
@scheduler_option
@_json_option
def status(scheduler: str | None, as_data: bool) -> None:
    """Show a cluster's master, workers, shuffles and running jobs."""
    with reach_master(scheduler) as master:
        store, service = master.ask_sync("service")
        jobs = [job for job in master.ask_sync("jobs") if job.state == "running"]
        excluded = master.ask_sync("excluded")
        address = master.client.scheduler.address if master.client.scheduler else "-"
    if as_data:
        found = {"master": address, "store": store, **_workers(service.workers, excluded)}
        shuffles = [asdict(each) for each in service.shuffles]
        click.echo(as_json(found | {"shuffles": shuffles, "jobs": [*map(_job, jobs)]}))
        return
    print_table([("Master:", str(address)), ("Store:", store)])
    click.echo()
    _print_workers(service.workers, excluded)
    if service.shuffles:
        rows = [
            (each.id, f"{each.committed}/{each.maps or '?'}", str(each.partitions or "?"))
            for each in service.shuffles
        ]
        click.echo()
        print_table([("SHUFFLE", "MAPS", "PARTITIONS"), *rows])
    if jobs:
        click.echo()
        print_jobs(jobs)


@subcommand(
    "workers",
    examples=[
        "shuttle workers --scheduler tcp://master:8786",
        "shuttle workers exclude tcp://10.0.0.5:40211",
        "shuttle workers include 10.0.0.5",
    ],
)
@click.argument("action", type=click.Choice(["list", "exclude", "include"]), default="list")
@click.argument("names", nargs=-1, metavar="[ADDRESS]...")
@scheduler_option
@_json_option
def workers(action: str, names: tuple[str, ...], scheduler: str | None, as_data: bool) -> None:
    """List a cluster's workers, or stop and start giving some of them blocks to store.

    An ADDRESS is a worker's address or name, or a host for all of its workers. An excluded worker
    still runs tasks, and serves the blocks that it has. The list lasts as long as the scheduler.
    """
    if action == "list" and names:
        raise UsageError("`shuttle workers list` takes no address")
    if action != "list" and not (names and all(names)):
        raise UsageError(f"name the worker to {action}; `shuttle workers` lists them")
    with reach_master(scheduler) as master:
        changes = (names, ()) if action == "exclude" else ((), names)
        excluded = master.ask_sync("excluded", *changes)
        _, service = master.ask_sync("service")
    if as_data:
        click.echo(as_json(_workers(service.workers, excluded)))
    else:
        _print_workers(service.workers, excluded)


def _workers(workers: Sequence[WorkerStatus], excluded: list[str]) -> dict[str, Any]:
    listed = [asdict(worker) | {"state": worker.state} for worker in workers]
    return {"workers": listed, "excluded": excluded}


def _print_workers(workers: Sequence[WorkerStatus], excluded: list[str]) -> None:
    rows: list[tuple[str, ...]] = [("WORKER", "STATE", "WEIGHT", "GROUP", "PUSHED", "READ")]
    for worker in workers:
        state = worker.state + f": {worker.exclusion}" * (worker.state == "failing")
        group = "/".join(filter(None, (worker.datacenter, worker.cluster))) or "-"
        moved = (format_size(worker.counters.get(n, 0)) for n in ("bytes_pushed", "bytes_read"))
        rows.append((worker.address, state, f"{worker.weight:g}", group, *moved))
    print_table(rows)
    if excluded:
        click.echo(f"\nExcluded: {', '.join(excluded)}")
