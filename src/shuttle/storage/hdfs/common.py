"""What both ways of reaching HDFS share."""

import errno
import os
from collections.abc import Collection

from shuttle.errors import UsageError
from shuttle.settings.section import unknown_name
from shuttle.sizes import MIB
from shuttle.storage.location import Location
from shuttle.storage.store import FileInfo, Limits

# A part ends a block, and each block costs the name node memory: so parts are a usual block long.
LIMITS = Limits(usual_part=128 * MIB)

_CHECKSUM_CHUNK = 512
_ERRORS = {
    "FileNotFoundException": errno.ENOENT,
    "ParentNotDirectoryException": errno.ENOTDIR,
    "FileAlreadyExistsException": errno.EEXIST,
    "QuotaExceededException": errno.EDQUOT,
    "AccessControlException": errno.EACCES,
    "SecurityException": errno.EACCES,
    # These are as final as a denial.
    "IllegalArgumentException": errno.EPERM,
    "InvalidPathException": errno.EPERM,
    "min-block-size": errno.EPERM,
}


def java_error(exception: str, message: str) -> OSError:
    """The `OSError` that means the same as a server's exception."""
    reason = message.partition("\n")[0] or exception
    said = f"{exception} {reason}"
    return OSError(
        next((code for name, code in _ERRORS.items() if name in said), errno.EIO), reason
    )


def describe(location: Location, size: int, milliseconds: int, is_folder: bool) -> FileInfo:
    return FileInfo(location, size, milliseconds / 1000, f"{size}-{milliseconds}", is_folder)


def check_options(root: Location, known: Collection[str]) -> None:
    for name in root.options.keys() - {*known, "login"}:
        raise unknown_name(f"the {root.scheme} storage option ", name, known)


def check_block_size(block_size: int | None) -> None:
    if block_size is not None and (block_size < 1 or block_size % _CHECKSUM_CHUNK):
        raise UsageError(f"an HDFS block size is a multiple of 512 bytes, and {block_size} is not")


def checked_path(location: Location) -> str:
    path = location.path
    if os.fsencode(path).decode(errors="replace") != path or {".", ".."} & set(path.split("/")):
        raise UsageError(f"{path!r} cannot be a path in HDFS")
    return path
