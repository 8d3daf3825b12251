"""Named endpoints on a Dask scheduler, worker or client, and references to them.

class Counter(rpc.Endpoint):
    total = 0

    def add(self, amount):
        self.total += amount
        return self.total

counter = rpc.node(worker).setup("counter", Counter())
counter.send("add", 1)
await counter.ask("add", 2)
"""

from shuttle.rpc.endpoint import Endpoint
from shuttle.rpc.errors import AskTimeoutError, PeerLostError, UnknownEndpointError
from shuttle.rpc.hosts import node
from shuttle.rpc.message import SCHEDULER
from shuttle.rpc.nodes import Node
from shuttle.rpc.ref import Ref

__all__ = [
    "SCHEDULER",
    "AskTimeoutError",
    "Endpoint",
    "Node",
    "PeerLostError",
    "Ref",
    "UnknownEndpointError",
    "node",
]
