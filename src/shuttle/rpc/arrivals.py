"""Joins calls with their cargo, which took another lane, and keeps them in order."""

from collections import deque
from collections.abc import Callable

from shuttle.rpc.message import Kind, Message, Payload


class Arrivals:
    """The requests from one peer."""

    def __init__(
        self, deliver: Callable[[Message], None], is_concurrent: Callable[[str], bool]
    ) -> None:
        self._deliver = deliver
        self._is_concurrent = is_concurrent
        self._cargo: dict[int, Payload | None] = {}
        self._lines: dict[str, deque[Message]] = {}  # by endpoint; the first awaits its cargo
        self._overtaken: dict[int, Message] = {}

    def add(self, message: Message) -> None:
        if message.kind is not Kind.CARGO:
            self._lines.setdefault(message.endpoint, deque()).append(message)
        elif call := self._overtaken.pop(message.number, None):
            self._deliver(call._replace(payload=message.payload))
        else:
            self._cargo[message.number] = message.payload
        self._advance(message.endpoint)

    def _advance(self, endpoint: str) -> None:
        line = self._lines.get(endpoint)
        while line:
            first = line[0]
            if first.kind is not Kind.CALL or first.payload is not None:
                self._deliver(first)
            elif first.number in self._cargo:
                self._deliver(first._replace(payload=self._cargo.pop(first.number)))
            elif first.wants_reply and self._is_concurrent(endpoint):
                self._overtaken[first.number] = first
            else:
                return
            line.popleft()
        self._lines.pop(endpoint, None)
