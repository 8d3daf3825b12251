"""The shuffles that one worker takes part in."""

import threading
from collections.abc import Iterator

from shuttle.shuffle.depot import Depot, Resources
from shuttle.shuffle.messages import Endings, Shuffle, check_name


class Depots:
    """Safe in threads. Fences off shuffles that have ended, and all but the latest epoch."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._lock = threading.Lock()
        self._depots: dict[str, Depot] = {}
        self._endings = Endings()

    def __iter__(self) -> Iterator[Depot]:
        return iter(list(self._depots.values()))

    def get(self, shuffle: Shuffle) -> Depot:
        """The depot of `shuffle`, made when the first message names it."""
        with self._lock:
            known = self._depots.get(shuffle.id)
            if known and known.shuffle.token == shuffle.token:
                return known
            if shuffle.token in self._endings or (known and known.shuffle.epoch > shuffle.epoch):
                raise shuffle.ended()
            if known:
                self._endings.add(known.shuffle, delete=False)
                known.seal(delete=False)
                known.close()
            depot = self._depots[check_name(shuffle.id)] = Depot(shuffle, self._resources)
            return depot

    def end(self, shuffle: Shuffle, delete: bool) -> Depot | None:
        """Seal the depot of `shuffle`, for the caller to close. None if that is past."""
        with self._lock:
            if shuffle.token in self._endings:
                return None
            self._endings.add(shuffle, delete)
            known = self._depots.get(shuffle.id)
            if known and known.shuffle.token != shuffle.token:
                return None
            depot = self._depots.pop(shuffle.id, None) or Depot(shuffle, self._resources)
            depot.seal(delete)
            return depot
