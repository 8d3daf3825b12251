"""The status page at /shuttle: a few fixed files, and the JSON that their script asks for."""

import dataclasses
import ipaddress
import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import resources
from typing import Any, get_args

from distributed import Scheduler
from distributed.comm.addressing import get_address_host
from tornado.web import RequestHandler

from shuttle._dask.core import Route
from shuttle._dask.dashboard import serves_every_interface
from shuttle.jobs.job import RunningJob
from shuttle.jobs.messages import Conclusion, JobStatus
from shuttle.jobs.timeline import AttemptRecord, Bar, Outcome, printable
from shuttle.monitoring.shuffles import LONGEST_ERROR, OperationSummary, ShuffleProgress, Skew
from shuttle.monitoring.summary import JobMonitor, StageSummary
from shuttle.shuffle.metrics import WORKER_STATES, ShuffleStatus, WorkerStatus

_FILES = {
    r"/shuttle": ("page.html", "text/html"),
    r"/shuttle/page\.css": ("page.css", "text/css"),
    r"/shuttle/page\.js": ("page.js", "text/javascript"),
    r"/shuttle/icon\.svg": ("icon.svg", "image/svg+xml"),
}
# With trusted types, the browser refuses to make markup of a string, whatever the script does.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)
_ONLY_HERE = (
    "This cluster is closed to the network, and so is its status page. Open the page on the "
    "scheduler's host or through a tunnel, or put that host's address in the dashboard's address."
)


def routes(scheduler: Scheduler, monitor: JobMonitor) -> list[Route]:
    files: list[Route] = [
        (path, _StaticFile, {"name": name, "kind": kind}) for path, (name, kind) in _FILES.items()
    ]
    return [
        *files,
        (r"/shuttle/", _Slash, {}),
        (r"/shuttle/status\.json", _Json, {"scheduler": scheduler, "monitor": monitor}),
    ]


class _PageHandler(RequestHandler):
    def set_default_headers(self) -> None:
        self.set_header("Content-Security-Policy", _POLICY)
        self.set_header("X-Content-Type-Options", "nosniff")
        self.set_header("Cache-Control", "no-cache")


class _StaticFile(_PageHandler):
    def initialize(self, name: str, kind: str) -> None:
        self._name, self._kind = name, kind

    def get(self) -> None:
        self.set_header("Content-Type", f"{self._kind}; charset=utf-8")
        self.write((resources.files("shuttle.monitoring") / "static" / self._name).read_bytes())


class _Slash(_PageHandler):
    def get(self) -> None:
        self.redirect("../shuttle")  # relative, like all of the page's links, for any proxy


class _Json(_PageHandler):
    def initialize(self, scheduler: Scheduler, monitor: JobMonitor) -> None:
        self._scheduler, self._monitor = scheduler, monitor

    async def get(self) -> None:
        if _is_exposed(self._scheduler) and not _is_loopback(self.request.remote_ip or ""):
            self.set_status(403)
            self.write({"error": _ONLY_HERE})
            return
        job, operation = (self.get_query_argument(n, "") or None for n in ("job", "operation"))
        self.write(await describe(self._monitor, job, operation))


def _is_exposed(scheduler: Scheduler) -> bool:
    """Whether Dask serves HTTP on every interface, as by default, for a closed cluster."""
    if not serves_every_interface(scheduler):
        return False
    addresses = (listener.listen_address for listener in scheduler.listeners)
    return all(
        each.startswith(("inproc:", "tls:", "wss:")) or _is_loopback(get_address_host(each))
        for each in addresses
    )


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    return host == "localhost"


# The JSON is as docs/watching.md describes it. Every list and text in it has a limit.
Json = dict[str, Any]

_MOST_JOBS = 200
_MOST_WORKERS = 200
_MOST_SHUFFLES = 20
_MOST_STAGES = 50
_MOST_NOTES = 20


async def describe(monitor: JobMonitor, chosen: str | None, chosen_operation: str | None) -> Json:
    """The cluster, and the details of the chosen job and operation, or else of the latest."""
    service, jobs = monitor.shuffles.status(), monitor.jobs()
    workers = sorted(service.workers, key=_worst_first)
    states = [worker.state for worker in workers]
    shown = next((job for job in jobs if chosen in (None, job.job)), None)
    operations = monitor.operations.summaries(chosen_operation)
    of_graphs = monitor.operations.open_shuffles()
    operation = next((each for each in operations if chosen_operation in (None, each.id)), None)
    shuffles = sorted(service.shuffles, key=lambda each: each.id in of_graphs)[:_MOST_SHUFFLES]
    return {
        "scheduler": monitor.address,
        "time": time.time(),
        "dashboard": monitor.home_page,
        "master": monitor.serving,
        "worker_states": {state: states.count(state) for state in WORKER_STATES},
        "workers": [_worker(monitor, worker) for worker in workers[:_MOST_WORKERS]],
        "lost_workers": [
            {"address": printable(address), "time": at}
            for address, at in monitor.lately_lost().items()
        ],
        "shuffles_open": len(service.shuffles),
        "shuffles": [_shuffle(monitor, each, of_graphs.get(each.id)) for each in shuffles],
        "operations_known": monitor.operations.count(),
        "operations": list(map(_operation, operations)),
        "operation": operation and dataclasses.asdict(operation),
        "jobs": [_job(monitor, job) for job in jobs[:_MOST_JOBS]],
        "job": await _details(monitor, shown) if shown else None,
    }


def _worst_first(worker: WorkerStatus) -> tuple[bool, bool, str]:
    return worker.state not in ("failing", "silent"), not worker.exclusion, worker.address


def _worker(monitor: JobMonitor, worker: WorkerStatus) -> Json:
    return {
        "address": printable(worker.address),
        "name": printable(worker.name),
        "state": worker.state,
        "problem": _whole(worker.exclusion) if worker.state == "failing" else None,
        "weight": worker.weight,
        "buffer_share": worker.load,
        "round_trip_seconds": monitor.round_trips.of(worker.address) or None,
        "counters": worker.counters,
    }


def _shuffle(monitor: JobMonitor, shuffle: ShuffleStatus, graph: ShuffleProgress | None) -> Json:
    ledger, skew = monitor.shuffles.state.ledger(shuffle.id), None
    if not ledger.shuffle.aligned:
        skew = Skew.of(graph.measure(monitor.shuffles) if graph else ledger.totals().size)
    return {
        "id": shuffle.id,
        "operation": graph and printable(graph.operation.title),
        "maps": shuffle.maps,
        "committed": shuffle.committed,
        "skew": skew and dataclasses.asdict(skew),
    }


def _operation(summary: OperationSummary) -> Json:
    """Without the peaks and the error, which only the chosen one needs."""
    skews = {"skew": summary.skew, "rows_read": summary.rows_read}
    brief = {name: it and {"bytes": it.bytes, "ratio": it.ratio} for name, it in skews.items()}
    return {n: value for n, value in vars(summary).items() if n != "error"} | brief


def _job(monitor: JobMonitor, status: JobStatus) -> Json:
    summary, is_running = monitor.summary(status.job), status.state == "running"
    told = monitor.master.conclusions.get(status.job, Conclusion())
    if progress := status.progress:
        rate = summary.stages[progress.stage].bytes_per_second
    else:  # its largest stage has seen all of its data once
        worked = (stage.bytes_done - stage.bytes_resumed for stage in summary.stages.values())
        rate = max([0, *worked]) / status.seconds if status.seconds else 0.0
    error = told.error or status.error
    return {
        "id": status.job,
        "command": printable(status.command),
        "target": printable(status.target),
        "state": status.state,
        "waiting": summary.waiting,
        "detached": status.detached,
        "started": summary.started,
        "ended": summary.started + status.seconds if summary.started and not is_running else None,
        "seconds": round(status.seconds, 3),
        "share_done": 1.0 if status.state == "succeeded" else summary.share_done(),
        "seconds_left": summary.seconds_left(status.seconds) if is_running else None,
        "progress": progress and _stage(progress.stage, summary.stages[progress.stage]),
        "bytes_per_second": round(told.bytes_per_second or rate),
        "attempts": {outcome: summary.outcomes[outcome] for outcome in get_args(Outcome)},
        "error": error and _whole(str(error)),
    }


def _stage(name: str, stage: StageSummary) -> Json:
    return {
        "stage": printable(name),
        "begun": stage.begun,
        "tasks_done": stage.tasks_done,
        "tasks": stage.tasks,
        "bytes_done": stage.bytes_done,
        "bytes": stage.bytes,
        "seconds": round(stage.seconds, 3),
        "bytes_per_second": round(stage.bytes_per_second),
    }


async def _details(monitor: JobMonitor, status: JobStatus) -> Json:
    summary = monitor.summary(status.job)
    timeline = await summary.timeline()
    job = monitor.master.running.get(status.job)
    running = list(_running(job)) if job else []
    known = summary.with_expected() if job else summary.stages
    stages = list(known.items())[-_MOST_STAGES:]
    skews = list(summary.skews.items())[-_MOST_SHUFFLES:]
    return _job(monitor, status) | {
        "failures": list(map(_failure, reversed(summary.failures))),
        "notes": [_whole(note) for note in itertools.islice(summary.notes, _MOST_NOTES)],
        "stages": [_stage(name, stage) for name, stage in stages],
        "skew": [{"stage": name, **dataclasses.asdict(skew)} for name, skew in skews],
        "timeline": [
            {"worker": printable(worker), "bars": list(map(_bar, bars))}
            for worker, bars in timeline.rows(running).items()
        ],
    }


def _failure(attempt: AttemptRecord) -> Json:
    return {
        "stage": printable(attempt.stage),
        "task": attempt.task,
        "attempt": attempt.attempt,
        "worker": printable(attempt.worker),
        "end": round(attempt.end, 3),
        "reason": _whole(attempt.reason),
    }


def _whole(text: str) -> str:
    return printable(text, LONGEST_ERROR)


def _running(job: RunningJob) -> Iterator[Bar]:
    now = job.now
    for worker, node in job.runner.workers.items():
        for place, attempt in enumerate(node.attempts.values()):
            # Only a heartbeat says that one has started, and short ones end before it.
            if attempt.live and (place < node.threads or attempt.started is not None):
                task, start = attempt.task, now - attempt.age(now)
                yield Bar(worker, task.stage.name, task.index, "running", start, now)


def _bar(bar: Bar) -> Json:
    return {
        "stage": printable(bar.stage),
        "outcome": bar.outcome,
        "start": round(bar.start, 3),
        "end": round(bar.end, 3),
        "lane": bar.lane,
        "attempts": bar.attempts,
        "title": _whole(bar.title),
    }
