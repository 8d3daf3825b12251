"""A lock for the runs that replace one folder's files, which needs only a store's listings.

Each run has a hidden folder in that folder, its claim. To take the lock it says so there, and then
looks at the other claims. Of two that do this at once, at least one sees the other, and waits.
"""

import os
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from shuttle import cancel
from shuttle.errors import ShuttleError
from shuttle.storage import leases
from shuttle.storage.search import REPLACING
from shuttle.storage.store import Location, is_scratch, scratch_beside

_ENDING = "c1a1"  # of a claim's name, so that few other hidden folders need a look
# A claim's files: the run has yet to finish; it wants or holds the lock; it has changed the folder.
_OPEN, _WANTED, _BEGUN = "open", "wanted", "begun"
_TERM = 60.0  # seconds for which `_WANTED` counts, where no lock of the system shows its holder
_PAUSE = 0.5


@dataclass(frozen=True)
class FolderClaim:
    """That of the run with `token`, on `folder`. It is swept with the run's other hidden files."""

    folder: Location
    token: str

    @property
    def place(self) -> Location:
        hidden = scratch_beside(self.folder / REPLACING, self.token)
        return hidden.with_path(hidden.path[: -len(_ENDING)] + _ENDING)

    @property
    def is_open(self) -> bool:
        return self.folder.store.info(self.place / _OPEN) is not None

    @property
    def has_begun(self) -> bool:
        """Whether this run was the last to change the folder."""
        return self.folder.store.info(self.place / _BEGUN) is not None

    def open(self) -> None:
        leases.new_scratch(self.folder / REPLACING, self.token)
        self._put(_OPEN)

    def begin(self) -> None:
        """Under the lock. A run that died midway can then no longer go on."""
        for other in self._others():
            self.folder.store.remove(other / _BEGUN)
        self._put(_BEGUN)

    def close(self) -> None:
        self.folder.store.remove(self.place / _OPEN)

    def discard(self) -> None:
        self.folder.store.discard(self.place)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for as long as another live run holds the lock."""
        while True:
            with self._wanting():
                if all(_lease(other).is_dead() for other in self._others()):
                    yield
                    return
            cancel.sleep(_PAUSE * random.random())

    @contextmanager
    def _wanting(self) -> Iterator[None]:
        is_over = threading.Event()

        def renew() -> None:
            while not is_over.wait(_TERM / 4):
                with suppress(ShuttleError):  # the next try may be in time
                    self._put(_WANTED)

        with ExitStack() as stack:
            stack.callback(leases.Lock(self.place / _OPEN).release)
            stack.callback(cancel.shielded()(self.folder.store.remove), self.place / _WANTED)
            self._put(_WANTED)
            (renewal := threading.Thread(target=renew, daemon=True)).start()
            stack.callback(renewal.join)
            stack.callback(is_over.set)
            yield

    def _others(self) -> list[Location]:
        places = self.folder.store.starting_with(self.folder, ".shuttle-")
        claims = (p for p in places if is_scratch(p.name) and p.name.endswith(_ENDING))
        return [each for each in claims if each.name != self.place.name]

    def _put(self, name: str) -> None:
        attempt = f"{self.token}:{os.urandom(8).hex()}"
        self.folder.store.write(self.place / name, [], False, None, attempt)


def _lease(claim: Location) -> leases.Lease:
    if (wanted := claim.store.info(claim / _WANTED)) is None:
        return leases.Lease(False, 0)
    running = leases.is_locked((claim / _OPEN).path) if claim.is_local else None
    return leases.Lease(running, wanted.mtime, _TERM)
