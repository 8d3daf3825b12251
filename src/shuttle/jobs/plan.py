"""What a job is made of: a plan yields stages, and each task of a stage runs as attempts."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from shuttle.shuffle import Totals
    from shuttle.shuffle.blocks import Bytes
    from shuttle.storage import Buffer, Location, Source
    from shuttle.storage.prefetch import FileRange


class Partition(NamedTuple):
    """A partition of what the earlier stage named `shuffle` wrote."""

    shuffle: str
    number: int


class BlockWriter(Protocol):
    """A task's way into the shuffle of its stage."""

    def write(
        self,
        partition: int,
        data: Buffer,
        *,
        run: int = 0,
        records: int = 0,
        size: int | None = None,
    ) -> None:
        """Add a block to a run of `partition`. `data` is not copied, so it must never change.

        `records` and `size`, by default the length of `data`, are summed into the stage's totals.
        """


class BlockRun(Protocol):
    """The blocks that one map wrote to one run of a partition, in order."""

    @property
    def map(self) -> int: ...

    @property
    def run(self) -> int: ...

    def __iter__(self) -> Iterator[Bytes]: ...


class BlockReader(Protocol):
    """One partition of a shuffle. A block is valid until the next of its run is taken."""

    def runs(self, maps: range | None = None) -> Sequence[BlockRun]:
        """The runs of these maps, or of all, by map and run. They can be read side by side."""

    def blocks(self) -> Iterator[Bytes]:
        """The blocks of every run, one run after the other."""


class Attempt(Protocol):
    """One try at a task, as the task's code sees it."""

    @property
    def id(self) -> str:
        """A decimal number that no other attempt has. Logs and shuffle segments carry it too."""

    @property
    def index(self) -> int:
        """The task's place in its stage, which is also its map number."""

    @property
    def writer(self) -> BlockWriter:
        """The writer of the stage's shuffle. The executor finishes and commits it."""

    def reader(self, shuffle: str, partition: int) -> BlockReader:
        """A reader of what the earlier stage named `shuffle` wrote."""

    def fetched(self) -> AbstractContextManager[Sequence[Source]]:
        """For each span of the stage's `reads`, a source that reads ahead. Use them in order."""

    def check(self) -> None:
        """Raise `CancelledError` if the attempt was killed. Cheap: call it every few ms."""

    def advance(self, nbytes: int) -> None:
        """Count `nbytes` of the task's size as done, and `check`."""


@dataclass(frozen=True)
class Stage:
    """Tasks that may all run at once, each of them perhaps more than once."""

    name: str
    """Unique in the job. Also the name of the shuffle that the stage writes."""
    task: Callable[[Attempt, Any], Any]
    """Picklable and deterministic. Each worker unpickles it once, and its threads share it."""
    items: Sequence[Any]
    """One task each. Task i is map i."""
    kind: str = ""
    """Statistics are kept by kind. Tasks of no kind are not drilled or counted, and are
    duplicated only if their worker stops answering or cannot start them."""
    sizes: Sequence[int] | None = None
    """Bytes of work for each task, for progress and to tell a straggler from a large task."""
    partitions: int = 0
    """Above zero if the stage writes a shuffle."""
    aligned: bool = False
    """Task i writes partition i only."""
    streamed: bool = False
    """Aligned, and the client takes the partitions in order as they commit."""
    compressed: bool = False
    """Its blocks are compressed on a cluster, even if the settings would not have that."""
    releases: tuple[str, ...] = ()
    """Shuffles that no later stage reads."""
    undo: Callable[[Any], None] | None = None
    """Called with each committed value if the job does not succeed, and with the value of any
    attempt that loses. So what an attempt makes must be its own: name it by `Attempt.id`.
    It may be called twice with one value."""
    outputs: Sequence[Location] = ()
    """Task i calls `storage.stage(outputs[i], attempt.id, ...)`, and `undo` aborts the result. The
    journal hears of it first, so it is removed even if its attempt dies before it can report."""
    reads: Callable[[int], Sequence[FileRange] | Partition] | None = None
    """What task i will read. If it is far, its worker starts on that before the task runs."""
    consumes: bool = False
    """A partition that `reads` names for a task is read by no other task, nor by a later stage."""

    @property
    def writes_shuffle(self) -> bool:
        return bool(self.partitions or self.aligned or self.streamed)


@dataclass(frozen=True)
class StageResult:
    """What a plan gets back for a stage."""

    values: list[Any]
    """What each task returned."""
    totals: Totals | None = None
    """Records and size by partition, if the stage wrote a shuffle."""


class ExpectedStage(NamedTuple):
    """A stage that a plan means to yield, with the name and kind that it will have."""

    name: str
    kind: str = ""


def outline_of(plan: object) -> Sequence[ExpectedStage]:
    """The stages that `plan` expects, if it says."""
    outline = getattr(plan, "outline", None)
    return outline() if outline else ()


class Plan(Protocol):
    """A picklable recipe for a job.

    It may also have a method `outline`, which gives its `ExpectedStage`s for the status page.
    """

    def stages(self) -> Generator[Stage, StageResult, Any]:
        """Yield each stage, and return the job's result.

        This runs on the scheduler's event loop, so it does no I/O and no heavy work. A resumed
        job replays it against the journal, so the same results must give the same stages.
        """


@dataclass(frozen=True)
class Identity:
    """A job's command and target find its journal, and its facts must match to resume it.

    All of it is stored and shown, so none of it may be secret.
    """

    command: str
    """Such as `sort`."""
    target: str
    """Where the output goes."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """Each input's version and each option that shapes the output, under a name for people."""

    @property
    def prefix(self) -> str:
        """How the id of every job with this command and target begins."""
        digest = hashlib.sha256(self.target.encode(errors="surrogatepass")).hexdigest()
        return f"{self.command}-{digest[:8]}-"

    def new_id(self) -> str:
        """A job id that no other job has, not even an identical one."""
        return self.prefix + secrets.token_hex(4)

    def changes_since(self, earlier: Identity) -> list[str]:
        """Each fact that differs, in words."""
        changes = []
        for name in {**earlier.facts, **self.facts}:
            before, now = earlier.facts.get(name), self.facts.get(name)
            if before is None:
                changes.append(f"{name} is new")
            elif now is None:
                changes.append(f"{name} is gone")
            elif before != now:
                changes.append(f"{name} was {before} and is now {now}")
        return changes
