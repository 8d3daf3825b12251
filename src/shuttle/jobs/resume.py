"""Finding the journal that a command resumes, and loading it. All of this blocks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

from shuttle.errors import JobError, UsageError
from shuttle.jobs.identity import Identity
from shuttle.jobs.journal import History, Owner, find_journals
from shuttle.jobs.journal.keyring import Keyring
from shuttle.jobs.journal.ownership import LEASE
from shuttle.jobs.plan import Plan, Stage
from shuttle.shuffle import Commit
from shuttle.storage import Location

_CHANGES_SHOWN = 5

Winners = dict[int, tuple[Any, Commit | None]]


@dataclass
class Undo:
    """What to call with which values if the job does not succeed."""

    call: Callable[[Any], None]
    values: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Replay:
    """What earlier runs of a job committed."""

    tasks: dict[str, int] = field(default_factory=dict)
    winners: dict[str, Winners] = field(default_factory=dict)
    undos: dict[str, Undo] = field(default_factory=dict)

    @classmethod
    def load(cls, history: History, keyring: Keyring, rebooted: bool) -> Self:
        undos = load_undos(history, keyring)
        if rebooted:
            history.distrust_outputs()
        winners = {
            name: {
                task: (keyring.loads(value), Commit.decode(commit) if commit else None)
                for task, (value, commit) in stage.done.items()
            }
            for name, stage in history.stages.items()
        }
        return cls({name: stage.tasks for name, stage in history.stages.items()}, winners, undos)

    def take(self, stage: Stage) -> Winners:
        """The value and the commit of each task of `stage` that need not run."""
        if (tasks := self.tasks.get(stage.name, len(stage.items))) != len(stage.items):
            raise JobError(
                f"stage {stage.name} had {tasks} tasks and now has {len(stage.items)}, "
                "so the job cannot be resumed; run it afresh"
            )
        return self.winners.pop(stage.name, {})

    def drop_rest(self) -> list[str]:
        """Forget and name the stages not yet taken, as they built on one that has to run."""
        names = list(self.winners)
        self.winners.clear()
        return names


def load_undos(history: History, keyring: Keyring) -> dict[str, Undo]:
    return {
        name: Undo(keyring.loads(stage.undo), [keyring.loads(v) for v, _ in stage.done.values()])
        for name, stage in history.stages.items()
        if stage.undo and stage.done
    }


def load(
    folder: Location, keyring: Keyring, fresh: Plan | None, rebooted: bool
) -> tuple[Plan, Replay]:
    """The journalled plan and its work. `fresh`, the plan of today's command, lends its secrets."""
    history = History.read(folder)
    if history is None:
        raise JobError(f"the journal {folder} is gone or damaged; run the job afresh")
    keyring.dumps(fresh)
    return keyring.loads(history.plan), Replay.load(history, keyring, rebooted)


def find_unfinished(store: Location, identity: Identity) -> str | None:
    """The id of the job that `identity` resumes, or None if there never was one."""
    found = [
        (history, Owner.of(folder))
        for folder in find_journals(store, identity.prefix).values()
        if (history := History.read(folder)) and history.identity.target == identity.target
    ]
    found.sort(key=lambda each: each[0].created, reverse=True)
    refusals = []
    for history, owner in found:
        if (refusal := _refusal(history, owner, identity)) is None:
            return history.job
        refusals.append(f"cannot resume job {history.job}: {refusal}")
    if refusals:
        raise UsageError(refusals[0])
    return None


def _refusal(history: History, owner: Owner, identity: Identity) -> str | None:
    if owner.alive:
        return f"it is still running on {owner.host}, or was less than {LEASE:g} s ago"
    afresh = "Run without --resume to start afresh"
    if changes := identity.changes_since(history.identity):
        more = len(changes) - _CHANGES_SHOWN
        shown = changes[:_CHANGES_SHOWN] + ([f"and {more} more"] if more > 0 else [])
        return f"{'; '.join(shown)}. {afresh}"
    if not history.resumable:
        return f"its data passed through its client. {afresh}"
    return None
