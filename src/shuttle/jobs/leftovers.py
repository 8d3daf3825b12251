"""Removing what dead jobs left: unfinished outputs, shuffles and journals. This blocks."""

import logging
import time
from dataclasses import dataclass

from shuttle import storage
from shuttle.errors import ShuttleError
from shuttle.jobs.journal import History, Owner, find_journals
from shuttle.jobs.journal.keyring import Keyring
from shuttle.jobs.journal.ownership import Claim
from shuttle.jobs.resume import load_undos
from shuttle.jobs.shuffles import shuffle_id
from shuttle.shuffle.store import shuffle_folder
from shuttle.storage import Location

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Leftover:
    """A dead job."""

    job: str
    description: str
    problem: str = ""
    """Why its unfinished output could not be removed."""


def clean(store: Location, idle: float, dry_run: bool = False) -> list[Leftover]:
    """Remove the jobs that have been dead for `idle` seconds. Live jobs are never touched."""
    leftovers = []
    for job, folder in find_journals(store).items():
        try:
            owner = Owner.of(folder)
            if owner.alive or time.time() - owner.seen < idle:
                continue
            history = History.read(folder)
            what = f"{history.identity.command} to {history.identity.target}" if history else ""
            problem = "" if dry_run else _remove(store, job, folder, history)
            leftovers.append(Leftover(job, what, problem))
        except ShuttleError as error:
            leftovers.append(Leftover(job, "", str(error)))
    return leftovers


def sweep(store: Location, retention: float) -> None:
    """`clean`, for a master that has nobody to tell but its log."""
    try:
        for leftover in clean(store, retention):
            logger.info("Swept dead job %s. %s", leftover.job, leftover.problem)
    except ShuttleError as error:
        logger.info("Could not sweep %s: %s", store, error)


def _remove(store: Location, job: str, folder: Location, history: History | None) -> str:
    # A master that was only suspended must not go on with half of its files.
    Claim.take(folder, new=False).renew(released=True)
    problem = ""
    try:
        for undo in reversed(load_undos(history, Keyring()).values()) if history else ():
            for value in undo.values:
                undo.call(value)
    except Exception as error:
        problem = str(error)
    for name in history.stages if history else ():
        storage.remove_tree(shuffle_folder(store, shuffle_id(job, name)))
    if not problem:
        storage.remove_tree(folder)
    return problem
