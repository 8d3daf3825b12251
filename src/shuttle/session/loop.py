"""An event loop of our own, so that the caller's thread may block, whatever else it runs."""

import asyncio
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from distributed.utils import LoopRunner
from tornado.ioloop import IOLoop

T = TypeVar("T")


@contextmanager
def background_loop() -> Iterator[IOLoop]:
    runner = LoopRunner()
    runner.start()
    try:
        yield runner.loop
    finally:
        runner.stop()


def run_on(loop: Any, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on a Tornado loop of another thread. An interruption here cancels it."""
    result = asyncio.run_coroutine_threadsafe(work, loop.asyncio_loop)
    try:
        return result.result()
    finally:
        result.cancel()
