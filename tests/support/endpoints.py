"""An endpoint that lets a test see, and hold up, what it is doing."""

import asyncio
import queue

from shuttle import rpc
from tests.support.clusters import PATIENCE


class Spy(rpc.Endpoint):
    def __init__(self):
        self.kept = []
        self.events = queue.SimpleQueue()
        self._gate = asyncio.Event()

    def next_event(self):
        return self.events.get(timeout=PATIENCE)

    def open_gate(self, cluster):
        cluster.loop.add_callback(self._gate.set)

    def echo(self, value):
        return value

    def keep(self, value):
        self.kept.append(value)

    def fail(self, error):
        raise error

    async def hold(self):
        self.events.put("holding")
        await self._gate.wait()

    async def relay(self, ref, value):
        return await ref.ask("echo", value)

    def on_error(self, error):
        self.events.put(error)

    def on_disconnect(self, address):
        self.events.put(address)

    async def on_stop(self):
        await asyncio.sleep(0)
        self.events.put("stopped")


class ConcurrentSpy(Spy):
    concurrent = True
