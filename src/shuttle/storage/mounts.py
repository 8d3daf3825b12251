"""What really lies behind a local path."""

import os
import re
import stat

from shuttle.storage.location import Location

_DESCRIPTORS = re.compile(r"/dev/fd|/proc/\d+(/task/\d+)?/fd")
_MOST_LINKS = 40


def is_stream(location: Location) -> bool:
    """Whether this can only be read or written from end to end, and must never be replaced."""
    if not location.is_local:
        return False
    try:
        found = os.stat(location.path)
        if stat.S_ISDIR(found.st_mode):
            return False
        if not stat.S_ISREG(found.st_mode) or _names_descriptor(location.path):
            return True
        # Files in /proc claim to be empty, and those in /sys to be one page long.
        doubtful = not found.st_blocks and found.st_size in (0, os.sysconf("SC_PAGESIZE"))
        return doubtful and not os.statvfs(location.path).f_blocks
    except OSError:
        return False


def is_in_memory(location: Location) -> bool:
    """Whether files written at `location` take up RAM."""
    if not location.is_local:
        return False
    device = os.stat(nearest_existing(location.path)).st_dev
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            kinds = {
                line.partition(" - ")[2].split()[0] for line in mounts if f" {number} " in line
            }
    except OSError:
        return False
    return not kinds.isdisjoint({"tmpfs", "ramfs", "devtmpfs"})


def nearest_existing(path: str) -> str:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return path


def _names_descriptor(path: str) -> bool:
    """Whether `path` is like /dev/stdout, which may stand for a file that is open to append."""
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(os.path.dirname(path))
        if _DESCRIPTORS.fullmatch(folder):
            return True
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return False
