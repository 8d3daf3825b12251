"""Puts the metrics and the status page on a server's HTTP port, and shuttle's lines in its log.

Embedded and private clusters have no such port, and start for every command: they import no more.
"""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import TYPE_CHECKING

from distributed import Scheduler, Worker

from shuttle import rpc
from shuttle._dask.core import add_pages, extend_metrics, serves_http
from shuttle.jobs.master import JobMaster
from shuttle.shuffle.master import ShuffleMaster

if TYPE_CHECKING:
    from shuttle.monitoring.summary import JobMonitor

logger = logging.getLogger(__name__)


@asynccontextmanager
async def serve_scheduler(
    scheduler: Scheduler, shuffles: ShuffleMaster, jobs: JobMaster
) -> AsyncIterator[JobMonitor | None]:
    if not serves_http(scheduler):
        yield None
        return
    from shuttle._dask import dashboard
    from shuttle.monitoring import metrics, page, summary

    with ExitStack() as undo:
        monitor = summary.JobMonitor(scheduler, shuffles, jobs)
        undo.callback(rpc.node(scheduler).members.on_leave(monitor.worker_left))
        undo.enter_context(logging_with_dask())
        undo.enter_context(extend_metrics(scheduler, lambda: metrics.of_scheduler(monitor)))
        undo.enter_context(add_pages(scheduler, page.routes(scheduler, monitor)))
        undo.enter_context(dashboard.linking_to(scheduler, "shuttle"))
        logger.info("Status page at: %s", dashboard.url_of(scheduler, "shuttle"))
        yield monitor


@asynccontextmanager
async def serve_worker(worker: Worker) -> AsyncIterator[None]:
    with ExitStack() as undo:
        if serves_http(worker):
            from shuttle.monitoring import metrics

            undo.enter_context(logging_with_dask())
            undo.enter_context(extend_metrics(worker, lambda: metrics.of_worker(worker)))
        yield


class _ToDask(logging.Handler):
    """Passes records to Dask's own handlers, which have its format and obey `silence_logs`."""

    def __init__(self) -> None:
        super().__init__()
        self.servers = 0

    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("distributed").handle(record)


_handler = _ToDask()


@contextmanager
def logging_with_dask() -> Iterator[None]:
    """Send shuttle's log lines where Dask's go, unless the user has set logging up."""
    ours = logging.getLogger("shuttle")
    if not _handler.servers and (ours.hasHandlers() or ours.level):
        yield
        return
    _handler.servers += 1
    ours.addHandler(_handler)
    ours.setLevel(logging.getLogger("distributed").level)
    try:
        yield
    finally:
        _handler.servers -= 1
        if not _handler.servers:
            ours.removeHandler(_handler)
            ours.setLevel(logging.NOTSET)
