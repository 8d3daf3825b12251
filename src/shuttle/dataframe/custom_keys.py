"""Keys of classes that define their own equality, whose text or pickle may differ when equal."""

import dataclasses
from inspect import isfunction
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from numbers import Number
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID

_ONE_SPELLING = (UUID, PurePosixPath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)


def stand_in(key: Any) -> Any:
    """What to hash in place of `key`, so that equal keys get one hash in every process.

    Python's own `hash` differs between processes. Where nothing else shows which keys are equal,
    they all get one stand-in, and so meet in one partition.
    """
    equals = type(key).__eq__
    if not isfunction(equals) or isinstance(key, Number):
        return key
    if isinstance(key, _ONE_SPELLING):
        return str(key)
    # The method that `dataclass` writes has no source file.
    if dataclasses.is_dataclass(key) and equals.__code__.co_filename == "<string>":
        owner: Any = next(base for base in type(key).__mro__ if "__eq__" in vars(base))
        return tuple(getattr(key, f.name) for f in dataclasses.fields(owner) if f.compare)
    return ""
