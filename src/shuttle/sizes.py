"""Byte sizes as people type and read them."""

import re
from decimal import Decimal

from shuttle.errors import UsageError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_PREFIXES = "kmgtpe"
_SIZE = re.compile(rf"\s*(\d+\.?\d*|\.\d+)\s*(?:([{_PREFIXES}])(?:i?b|i)?|(b))?\s*", re.IGNORECASE)


def parse_size(size: int | str, bare: int = 1) -> int:
    """Bytes in `64M`, `1.5GiB` or `100b`. Units are powers of 1024; no unit means `bare` bytes."""
    match = _SIZE.fullmatch(str(size))
    if not match:
        raise UsageError(f"{size!r} is not a size; write it like 512K, 64M or 2G")
    number, prefix, in_bytes = match.groups()
    unit = KIB ** (_PREFIXES.index(prefix.lower()) + 1) if prefix else 1 if in_bytes else bare
    return int(Decimal(number) * unit)


def format_size(size: float) -> str:
    """`size` bytes for a message, such as `1.5 MiB`."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_PREFIXES))
    if not power:
        return f"{size:.0f} B"
    return f"{size / KIB**power:.1f} {_PREFIXES[power - 1].upper()}iB"
