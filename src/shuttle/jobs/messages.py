"""What the job master, its workers and its clients tell each other."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shuttle.errors import ShuttleError
from shuttle.jobs.plan import Attempt, Identity
from shuttle.jobs.report import Progress, Report

if TYPE_CHECKING:
    from shuttle.jobs.visibility import Admission
    from shuttle.shuffle import Commit, Shuffle
    from shuttle.shuffle.handle import Far
    from shuttle.shuffle.messages import ReadPlan
    from shuttle.storage.prefetch import FileRange

JOB_MASTER = "job-master"
JOB_WORKER = "job-worker"

JobState = Literal["running", "succeeded", "failed", "cancelled", "abandoned"]


def name_attempt(attempt: str, task: int, stage: str) -> str:
    """An attempt as the logs call it."""
    return f"attempt {attempt} at task {task} of stage {stage}"


@dataclass(frozen=True)
class JobRequest:
    """A client asks for a job."""

    identity: Identity
    client: str
    """Empty for a job that a master adopts."""
    settings: Mapping[str, Any]
    """Only those that the user chose. The master has the rest."""
    store: str | None = None
    resume: bool = False
    admission: Admission | None = None
    """None if any worker will do."""


class JobOpened(NamedTuple):
    """The answer to a `JobRequest`."""

    job: str
    unfinished: str | None = None
    """A dead job that the request would have resumed, had it asked to."""


class LocatedPartition(NamedTuple):
    """A partition, and where the master knew its blocks to be."""

    shuffle: Shuffle
    number: int
    plan: ReadPlan


@dataclass(frozen=True)
class Assignment:
    """The argument of an attempt's Dask task."""

    job: str
    attempt: str
    stage: str
    revision: int
    """Changes when the stage's `StageSpec` does."""
    index: int
    item: Any
    size: int
    fail_at: float | None
    spec: StageSpec | None = None
    """Comes with a far worker's first attempts, to spare them the asking."""
    spans: Sequence[FileRange] = ()
    partition: LocatedPartition | None = None
    """This and `spans` are what to read ahead."""


@dataclass(frozen=True)
class StageSpec:
    """What all attempts of a stage share. Each worker fetches it once."""

    task: Callable[[Attempt, Any], Any]
    undo: Callable[[Any], None] | None
    writes: bool
    shuffles: Mapping[str, Shuffle]
    far: Far | None = None


@dataclass(frozen=True)
class Finished:
    """How an attempt ended."""

    job: str
    attempt: str
    seconds: float = 0.0
    value: Any = None
    commit: Commit | None = None
    error: ShuttleError | None = None
    landing: float = 0.0
    """Of `seconds`, those after the task's own work, until its pushes were durable."""


@dataclass(frozen=True)
class JobStatus:
    """A job as it is now. One that is no longer running has also been cleaned up."""

    job: str
    command: str
    target: str
    state: JobState
    detached: bool
    seconds: float
    progress: Progress | None = None
    error: ShuttleError | None = None

    @property
    def outcome(self) -> str:
        """Its state; or "incomplete" for a copy that went on past failures."""
        return "incomplete" if self.state == "succeeded" and self.error else self.state


class Conclusion(NamedTuple):
    """What a command tells its user of a job that has ended, where only it can know that."""

    bytes_per_second: float | None = None
    error: ShuttleError | None = None


@dataclass(frozen=True)
class Ready:
    """Partitions of a streamed stage that the client can take."""

    shuffle: Shuffle
    partitions: range


@dataclass(frozen=True)
class Ending:
    """A job's status and report, and what its plan returned."""

    status: JobStatus
    report: Report
    result: Any = None

    def unless_failed(self) -> Ending:
        """Raise the job's error, if it has one, with its report."""
        if error := self.status.error:
            error.report = self.report
            raise error
        return self
