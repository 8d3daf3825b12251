"""The three ways in which an ask goes unanswered."""

from shuttle.errors import ClusterError


class UnknownEndpointError(ClusterError):
    """The peer is there, but has no endpoint of that name, or it has stopped."""


class PeerLostError(ClusterError):
    """The peer died, left or cannot be reached. It may have handled the message."""


class AskTimeoutError(ClusterError):
    """No reply came in time. The message may yet be handled."""
