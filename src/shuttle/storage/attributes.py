"""What a file has besides its bytes."""

from dataclasses import dataclass

ANY_MODE = 0o777


@dataclass(frozen=True)
class Attributes:
    """What a new file gets before it appears, as far as its store can keep that."""

    origin: str = ""
    """Stands for its source, and is kept as a note."""
    mtime_ns: int | None = None
    mode: int | None = None
    mask: int = ANY_MODE
    """With no `mode`, the most that its usual one may allow."""
    headers: tuple[tuple[str, str], ...] | None = None
    """The metadata of the S3 object that it copies, by lower-case name, if that has been read."""
    group: int | None = None
    """On disk, the group that its group bits are meant for. Any other gets none of them."""

    @property
    def sets_mode(self) -> bool:
        return self.mode is not None or self.mask != ANY_MODE

    @property
    def inherited(self) -> int | None:
        """The mask on the mode that it takes from a file that it replaces, if it takes that."""
        return self.mask | 0o7000 if self.mode is None else None


NO_ATTRIBUTES = Attributes()


def privacy_mask(mode: int | None, is_folder: bool = False) -> int:
    """The mask that shuts out of a copy those who cannot read, or enter, an original of `mode`."""
    if mode is None:
        return ANY_MODE
    needed = 0o1 if is_folder else 0o4
    return 0o700 | 0o070 * bool(mode >> 3 & needed) | 0o007 * bool(mode & needed)
