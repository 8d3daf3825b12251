"""Lets a command clean up after a signal, and then end as the signal would have ended it."""

import os
import signal
import sys
import threading
import time
from types import FrameType
from typing import NoReturn

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# `timeout` and closing terminals signal a process twice at once, which is still one request.
_ECHO_SECONDS = 1.0
_RETRY_SECONDS = 0.05


class Interrupts:
    """Inside this context Ctrl-C, SIGTERM and SIGHUP all raise `KeyboardInterrupt`, once.

    A later signal ends the process without waiting for the cleanup.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._armed = False

    def __enter__(self) -> None:
        self._armed = True
        sys.unraisablehook = self._on_unraisable
        for number in _SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under `nohup`.
                signal.signal(number, self._on_signal)

    def __exit__(self, *_: object) -> None:
        self._armed = False

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        if self.received is None or self._armed:
            self.received, self._received_at = number, time.monotonic()
        elif time.monotonic() - self._received_at > _ECHO_SECONDS:
            end_by_signal(number)
        if self._armed:
            self._armed = False
            raise KeyboardInterrupt

    def _on_unraisable(self, lost: "sys.UnraisableHookArgs") -> None:
        """Python drops what a finalizer or a C callback raises, so raise an interrupt again."""
        if lost.exc_type is not KeyboardInterrupt or self.received is None:
            sys.__unraisablehook__(lost)
            return
        self._armed = True
        main_thread = threading.main_thread().ident
        threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (main_thread, self.received)).start()


def end_by_signal(number: int) -> NoReturn:
    """Die of the signal, so that a shell running a script sees it and stops too."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    os._exit(128 + number)  # The first process of a container is immune to its own signals.
