"""The small outputs of `shuttle.compute` come with the news that they are made.

Dask's scheduler would fetch each once the client asks for it, which takes another round trip.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Scheduler, Worker
from distributed.protocol.serialize import Serialized, serialize

from shuttle._dask import core
from shuttle._dask import slowlinks as hooks
from shuttle.sizes import MIB

_NAME = "shuttle-output"  # of the listener, and of the annotation that asks for a result
_MOST_OUTPUTS = 64  # of one graph
_MOST_BYTES = 64 * MIB  # that the scheduler holds


class _SentOutput(NamedTuple):
    run: int
    header: dict[str, Any]
    frames: list[bytes]

    @property
    def size(self) -> int:
        return sum(map(len, self.frames))


class OutputCache:
    """The scheduler's side. It keeps each output, still serialized, until a client takes it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._outputs: dict[Key, _SentOutput | None] = {}
        self._bytes = 0
        core.listen(scheduler, _NAME, self)
        hooks.answer_gathers(scheduler, self._take)

    def expect(self, keys: Collection[Key]) -> None:
        """Call it before the tasks `keys` are sent to workers."""
        for task in map(self._scheduler.tasks.get, keys if len(keys) <= _MOST_OUTPUTS else ()):
            if task and task.state in ("released", "waiting"):
                task.annotations = {**(task.annotations or {}), _NAME: True}
                self._outputs.setdefault(task.key, None)

    def forget(self, key: Key) -> _SentOutput | None:
        if output := self._outputs.pop(key, None):
            self._bytes -= output.size
        return output

    def made(self, key: Key, output: _SentOutput) -> None:
        """A worker's message."""
        if key in self._outputs and self._bytes + output.size <= _MOST_BYTES:
            self.forget(key)
            self._outputs[key] = output
            self._bytes += output.size

    def _take(self, key: Key) -> Serialized | None:
        output, task = self.forget(key), self._scheduler.tasks.get(key)
        # Another run's may differ from what the workers hold.
        if output and task and (task.state, task.run_id) == ("memory", output.run):
            return Serialized(output.header, output.frames)
        return None


def send_output(worker: Worker, key: Key, limit: int) -> None:
    """Send the scheduler a result that has just been made, if it asked and the result is small."""
    run, size = hooks.run_annotated(worker, key, _NAME), hooks.size_held(worker, key)
    if run is None or size is None or size > limit:
        return
    try:
        header, frames = serialize(worker.data[key], on_error="raise")
    except Exception:  # Dask meets the same error, and reports it its own way
        return
    if (output := _SentOutput(run, header, list(map(bytes, frames)))).size <= limit:
        core.tell_scheduler_first(worker, _NAME, "made", key, output)
