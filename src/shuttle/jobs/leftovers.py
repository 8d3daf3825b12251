"""Removing what dead jobs left: unfinished outputs, shuffles and journals. This blocks."""

import logging
import os
import time
from dataclasses import dataclass

from shuttle import storage
from shuttle.errors import ShuttleError
from shuttle.jobs.journal import History, Owner, find_journals
from shuttle.jobs.journal.keyring import Keyring
from shuttle.jobs.journal.ownership import Claim
from shuttle.jobs.resume import Replay
from shuttle.jobs.shuffles import shuffle_id
from shuttle.shuffle import store as shuffle_store
from shuttle.storage import Location

logger = logging.getLogger(__name__)

# Several times the longest that a live shuffle goes, by default, without renewing its lease.
_SHUFFLE_LEASE = 600.0


@dataclass(frozen=True)
class Leftover:
    what: str
    problem: str = ""
    """Why some of it is still there."""


def clean(store: Location, idle: float | None, dry_run: bool = False) -> list[Leftover]:
    """Remove the jobs and shuffles that have been dead for `idle` seconds, or are surely dead."""
    leftovers = _clean_jobs(store, idle or 0.0, dry_run)
    journalled = {
        shuffle_id(job, name)
        for job, folder in find_journals(store).items()
        if (history := History.read(folder))
        for name in history.stages
    }
    # The others were kept, or are no job's. Only on a disk does a lock protect those in use.
    if idle is None or not store.is_local:
        idle = max(idle or 0.0, _SHUFFLE_LEASE)
    strays = shuffle_store.sweep(store, idle, journalled, dry_run)
    return leftovers + [Leftover(f"shuffle {folder}") for folder in strays]


def clean_outputs(folder: Location, idle: float, recursive: bool) -> list[Leftover]:
    """Remove the unfinished outputs in `folder`, of whatever job, that are `idle` seconds old."""
    removed = [Leftover(f"unfinished output {x}") for x in storage.remove_leftovers(folder, idle)]
    for inner in storage.list_folders(folder) if recursive else ():
        if not (inner.is_local and os.path.islink(inner.path)):
            removed += clean_outputs(inner, idle, recursive)
    return removed


def sweep(store: Location, retention: float) -> None:
    """Remove jobs that have been dead for `retention` seconds, telling nobody but the log."""
    try:
        for leftover in _clean_jobs(store, retention, dry_run=False):
            logger.info("Swept %s. %s", leftover.what, leftover.problem)
    except ShuttleError as error:
        logger.info("Could not sweep %s: %s", store, error)


def _clean_jobs(store: Location, idle: float, dry_run: bool) -> list[Leftover]:
    leftovers = []
    for job, folder in find_journals(store).items():
        what = f"job {job}"
        try:
            owner = Owner.of(folder)
            if owner.alive or time.time() - owner.seen < idle:
                continue
            if history := History.read(folder):
                what += f" ({history.identity.command} to {history.identity.target})"
            if not dry_run:
                _remove(store, folder, history)
            leftovers.append(Leftover(what))
        except Exception as error:  # an undo may raise anything, and must not spare other jobs
            leftovers.append(Leftover(what, str(error)))
    return leftovers


def _remove(store: Location, folder: Location, history: History | None) -> None:
    """The journal goes last, and stays if an undo fails, as nothing else knows of the output."""
    # A master that was only suspended must not go on with half of its files.
    Claim.take(folder, new=False).renew(released=True)
    if history:
        for name in history.stages:
            storage.remove_tree(shuffle_store.shuffle_folder(store, shuffle_id(history.job, name)))
        for undo in Replay.to_undo(history, Keyring()).cleanups(succeeded=False):
            for value in undo.values:
                undo.call(value)
    storage.remove_tree(folder)
