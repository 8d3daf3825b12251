"""A command's last word on its job, so that the status page shows what the command does."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from shuttle.errors import ShuttleError
from shuttle.jobs.report import Report
from shuttle.session.cluster import Cluster, ClusterChoice, open_cluster

_PATIENCE = 5.0  # seconds


class CommandScope(ExitStack):
    """Stays connected to an existing cluster until the command has its final report or error."""

    _cluster: Cluster | None = None

    @contextmanager
    def open_cluster(self, choice: ClusterChoice) -> Iterator[Cluster]:
        """Any other kind of cluster ends with the block."""
        with ExitStack() as own:
            cluster = own.enter_context(open_cluster(choice))
            if cluster.kind == "existing":
                self.enter_context(own.pop_all())
                self._cluster = cluster
            yield cluster

    def conclude(
        self, report: Report | None, size: int = 0, error: ShuttleError | None = None
    ) -> None:
        """Tell the master the throughput of `size` bytes in `report`'s time, and the `error`."""
        if self._cluster and report and report.job and not report.detached:
            from shuttle.jobs.messages import Conclusion

            if error := copy.copy(error):
                error.report = None  # which may list a million files
            told = Conclusion(report.rate(size) or None, error)
            master = self._cluster.connection.master
            with suppress(ShuttleError, TimeoutError):  # the work itself is over
                master.ask_sync("conclude", report.job, told, timeout=_PATIENCE)
