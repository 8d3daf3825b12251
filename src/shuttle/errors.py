"""The errors that shuttle raises. Each message says what happened, where, and what to do."""


class ShuttleError(Exception):
    """The base of every error that a user should see without a traceback."""


class UsageError(ShuttleError, ValueError):
    """An option or a setting is wrong. Never retried."""


class InputError(ShuttleError):
    """An input is missing, malformed or changed while it was read. Never retried."""


class DisorderError(InputError):
    """A check found a record out of order."""


class StoreError(ShuttleError):
    """A store failed to read or write. Another attempt may succeed."""


class StoreFullError(StoreError):
    """A store has no room left."""


class DataLostError(ShuttleError):
    """No intact copy of some committed blocks is left.

    `maps` names the maps that made them, and is empty when only an audit can tell.
    """

    def __init__(self, message: str, shuffle: str = "", maps: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.shuffle = shuffle
        self.maps = maps


class ClusterError(ShuttleError):
    """The cluster cannot be reached, or cannot run shuttle."""


class JobError(ShuttleError):
    """A job ran out of attempts or of workers."""


class CancelledError(ShuttleError):
    """A job or an attempt was told to stop."""
