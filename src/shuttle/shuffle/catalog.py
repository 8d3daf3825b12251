"""A process's cache of the indexes of one shuffle's stored segments."""

import logging
import re
import threading

from shuttle import storage
from shuttle.errors import ShuttleError
from shuttle.shuffle.blocks import Entries
from shuttle.shuffle.gauges import Counters
from shuttle.shuffle.messages import check_name
from shuttle.shuffle.segment import read_index
from shuttle.shuffle.shelf import Shelf
from shuttle.sizes import MIB

logger = logging.getLogger(__name__)

_SEGMENT = re.compile(r"([0-9a-f]{16})\.seg")
_CACHE_SIZE = 64 * MIB


def segment_name(segment: int) -> str:
    return f"{segment:016x}.seg"


class Catalog:
    """Safe in threads. A segment whose index is unreadable is left out, as if it were missing."""

    def __init__(self, folder: storage.Location, counters: Counters) -> None:
        self._folder = folder
        self._counters = counters
        self._lock = threading.Lock()
        self._shelves: dict[str, Shelf] = {}

    def locate(self, shelves: list[str], partition: int, refresh: bool) -> dict[str, Entries]:
        """The blocks of `partition` on each shelf. Only `refresh` lists a known shelf again."""
        with self._lock:
            unread = [name for name in shelves if refresh or name not in self._shelves]
            for name in unread:
                self._shelves[name] = self._updated(name, self._shelves.get(name) or Shelf())
            if unread and sum(shelf.rows.nbytes for shelf in self._shelves.values()) > _CACHE_SIZE:
                self._shelves = {name: self._shelves[name] for name in shelves}
            return {name: self._shelves[name].find(partition) for name in shelves}

    def inventory(self) -> dict[str, Entries]:
        """Every block in the store as it is now, whatever was cached."""
        with self._lock:
            self._shelves.clear()
        names = [shelf.name for shelf in storage.list_folders(self._folder)]
        return {name: self._updated(name, Shelf()).rows for name in names}

    def forget(self, shelf: str) -> None:
        with self._lock:
            self._shelves.pop(shelf, None)

    def _updated(self, name: str, shelf: Shelf) -> Shelf:
        files = {
            int(match[1], 16): file
            for file in storage.list_files(self._folder / check_name(name))
            if (match := _SEGMENT.fullmatch(file.location.name))
        }
        shelf.remove(shelf.segments - files.keys())
        for segment in files.keys() - shelf.segments:
            try:
                shelf.add(segment, read_index(files[segment]))
            except ShuttleError as error:
                self._counters.add("checksum_failures")
                logger.warning("Skipping a segment: %s", error)
        return shelf
