"""What this machine has to give, and every call that differs between Linux and macOS."""

import errno
import fcntl
import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, TYPE_CHECKING

from shuttle.sizes import MIB, parse_size

if TYPE_CHECKING:
    from subprocess import Popen

ZSTD_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
PROC = Path("/proc")

# macOS's own libraries may crash in a child that does not go on to `exec`.
FORK_IS_SAFE = sys.platform == "linux"

_NOTE = b"user.shuttle"
_DESCRIPTOR_FOLDER = re.compile(r"/dev/fd|/proc/\d+(/task/\d+)?/fd")
_NO_KERNEL_COPY = {errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM}

# Less than this only makes a job slow: the interpreter alone takes ten times as much.
_LEAST_BUDGET = 4 * MIB

is_command: ContextVar[bool] = ContextVar("shuttle-command", default=False)
"""Whether this process is the `shuttle` command, and so holds nothing of a user's program."""

# Controller: its limits, its usage, and the statistics of cache that it can drop.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")),
    "memory": (
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def cpu_count(root: Path = Path("/")) -> int:
    """The cores that this process may use, given its affinity and its container's quota.

    Dask has such a function, but importing it would be a quarter of a small job's time.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cores or 1, *_cgroup_cores(root)])


def memory_budget(given: int | str | None = None) -> int:
    """The bytes that a job may use: those `given`, or half of what is available."""
    return max(available_memory() // 2 if given is None else parse_size(given), _LEAST_BUDGET)


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that this process can take before the kernel or a cgroup objects."""
    import psutil

    return min([int(psutil.virtual_memory().available), *_cgroup_room(root)])


def _cgroups(root: Path) -> Iterator[tuple[Path, str]]:
    """The folders of the groups that may limit this process, each with its controllers."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, group = membership.split(":", 2)
        # Any ancestor may set the limit, and a container sees only its own, at the top.
        for ancestor in (Path(group), *Path(group).parents):
            yield root / "sys/fs/cgroup" / controllers / ancestor.relative_to("/"), controllers


def _cgroup_cores(root: Path) -> Iterator[int]:
    for folder, controllers in _cgroups(root):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        with suppress(OSError, ValueError):  # no such group here, or "max"
            quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
            if quota > 0:
                yield -(-quota // period)


def _cgroup_room(root: Path) -> Iterator[int]:
    for folder, controllers in _cgroups(root):
        if controllers in _CGROUP_FILES:
            limits, usage, caches = _CGROUP_FILES[controllers]
            for name in limits:
                with suppress(OSError, ValueError):  # no such group here, or "max"
                    limit = int((folder / name).read_text())
                    yield max(limit - _in_use(folder, usage, caches), 0)


def _in_use(folder: Path, usage: str, caches: tuple[str, ...]) -> int:
    try:
        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        return int((folder / usage).read_text()) - sum(int(stats.get(c, 0)) for c in caches)
    except OSError:
        return 0


def this_machine() -> dict[str, str]:
    """The host, its boot and its space of process ids: where a process id means one process."""
    try:
        boot = (PROC / "sys/kernel/random/boot_id").read_text().strip()
        processes = os.readlink(PROC / "self/ns/pid")
    except OSError:
        import psutil

        boot, processes = str(int(psutil.boot_time())), ""
    return {"host": socket.gethostname(), "boot": boot, "processes": processes}


def file_system_type(path: str) -> str:
    """The type of the file system that holds `path`, or would hold it, such as "ext4"."""
    import psutil

    types = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = os.path.realpath(path)
    while path not in types and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return str(types.get(path, ""))


def descriptor_folder() -> str | None:
    """The folder in which other processes can open this one's descriptors. macOS has none."""
    folder = PROC / str(os.getpid()) / "fd"
    return str(folder) if folder.is_dir() else None


def is_descriptor_folder(path: str) -> bool:
    """Whether the files in this folder stand for some process's open descriptors."""
    return bool(_DESCRIPTOR_FOLDER.fullmatch(path))


def widen_pipe(file: IO[bytes]) -> None:
    """If `file` is a pipe, let it hold 16 times as much, which spares switches of process."""
    if hasattr(fcntl, "F_SETPIPE_SZ"):
        with suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETPIPE_SZ, MIB)


def reserve(descriptor: int, size: int) -> None:
    """Set aside the blocks for a file of `size` bytes, where the system can."""
    if size and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise


def copy_some(source: int, target: int, count: int, start: int, offset: int) -> int:
    """Copy up to `count` bytes at `start` of `source` to `offset` of `target`, and say how many."""
    if hasattr(os, "copy_file_range"):
        try:
            return os.copy_file_range(source, target, count, start, offset)
        except OSError as error:
            if error.errno not in _NO_KERNEL_COPY:
                raise
    return os.pwrite(target, os.pread(source, min(count, 8 * MIB), start), offset)


def discard_pages(address: int, size: int) -> None:
    """Give back the memory of whole pages, whose bytes are then lost."""
    import ctypes
    import mmap

    advise = ctypes.pythonapi.madvise  # with the GIL, which takes longer to win back than this
    advise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def sync(descriptor: int) -> None:
    """Return once the file would outlast a power cut. macOS's `fsync` stops short of that."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):  # network shares refuse it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def get_note(path: str) -> str:
    """Shuttle's extended attribute of a file, or "". Python has no such calls on macOS."""
    try:
        return os.getxattr(path, _NOTE).decode(errors="replace")
    except (OSError, AttributeError):
        return ""


def set_note(path: str, text: str) -> None:
    """Set what `get_note` reads, where the system and the file system can."""
    with suppress(OSError, AttributeError):
        os.setxattr(path, _NOTE, text.encode())


def await_exit(process: "Popen[bytes]") -> None:
    """Wait for a child to end. Linux leaves it unreaped, so its group's id stays its own."""
    if sys.platform == "linux" and hasattr(os, "waitid"):
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    else:
        process.wait()


def system_bundle() -> str | bool:
    """The authorities that this machine trusts, as a `verify` for requests and botocore."""
    import ssl

    paths = ssl.get_default_verify_paths()
    # Ubuntu 22.04 has no file where OpenSSL looks for one.
    found = paths.cafile or f"{paths.capath}/ca-certificates.crt"
    return found if os.path.isfile(found) else True
