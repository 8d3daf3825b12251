"""Which workers get a task's next attempts."""

import heapq
from collections.abc import Collection, Iterable

from shuttle.jobs.state import NodeState, TaskState


def choose(
    task: TaskState, copies: int, with_room: Collection[NodeState], nodes: Iterable[NodeState]
) -> list[NodeState]:
    """Up to `copies` different workers for `task`, or none if it should wait.

    The first has room, and has failed the task no more often than any other. The rest are the
    least loaded, with room or not: a copy that is still queued when its rival wins costs nothing.
    """
    if copies == 1 and not task.launched:
        return [min(with_room, key=lambda node: node.load)]

    def rank(node: NodeState) -> tuple[int, bool, float]:
        return task.failed_on[node.address], node not in with_room, node.load

    taken = {attempt.node for attempt in task.live}
    free = (node for node in nodes if node.available and node not in taken)
    chosen = heapq.nsmallest(copies, free, key=rank)
    return chosen if chosen and chosen[0] in with_room else []
