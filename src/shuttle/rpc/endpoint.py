"""The class that users extend."""

from __future__ import annotations

import logging
from collections.abc import Awaitable
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from shuttle.rpc.ref import Ref

logger = logging.getLogger(__name__)


class Endpoint:
    """Something that takes messages. Each public method of a subclass is one.

    Methods and hooks may be plain or async. They run on the event loop of the scheduler, worker
    or client, so slow work belongs in `asyncio.to_thread`.
    """

    concurrent: ClassVar[bool] = False
    """False: one message at a time. True: messages start in order, and async methods overlap."""

    ref: Ref
    """This endpoint's own reference, from the moment it is set up."""

    def on_start(self) -> Awaitable[None] | None:
        """Runs before the first message. If it raises, the endpoint stops."""

    def on_stop(self) -> Awaitable[None] | None:
        """Runs after the last message."""

    def on_error(self, error: Exception) -> Awaitable[None] | None:
        """Takes what no asker can: an error from a one-way message or from another hook."""
        logger.error("Error in %s", self.ref, exc_info=error)
        return None

    def on_disconnect(self, address: str) -> Awaitable[None] | None:
        """A peer with which this endpoint's node had exchanged messages is gone."""
