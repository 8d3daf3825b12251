"""The options that every command that runs a job takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shuttle.errors import UsageError
from shuttle.settings.jobs import JobSettings

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """Where and how a job runs. `None` leaves a choice to the config, then to the cluster."""

    client: Client | None = None
    scheduler: str | None = None
    workers: int | None = None
    redundancy: int | None = None
    task_fail_probability: float | None = None
    node_fail_probability: float | None = None
    seed: int | None = None
    heartbeat_interval: float | str | None = None
    resume: bool = False
    detach: bool = False
    progress: bool = True
    """Show a progress bar if standard error is a terminal."""

    def __post_init__(self) -> None:
        self.settings(JobSettings())
        if self.detach and self.workers is not None:
            raise UsageError("--detach needs a cluster that outlives this command, not --workers")

    def settings(self, defaults: JobSettings) -> JobSettings:
        """`defaults`, overlaid with the options that were given."""
        return defaults.override(
            redundancy=self.redundancy,
            task_fail_probability=self.task_fail_probability,
            node_fail_probability=self.node_fail_probability,
            seed=self.seed,
            heartbeat_interval=self.heartbeat_interval,
        )

    @property
    def needs_runner(self) -> bool:
        """Whether these options only make sense on a cluster, however small the input."""
        asked = self.settings(JobSettings.load())
        drills = asked.task_fail_probability or asked.node_fail_probability
        return bool(drills or asked.redundancy > 1 or self.workers or self.resume or self.detach)
