"""The statistics of a job, counted from its timeline so that they always add up."""

import statistics
from collections import Counter
from collections.abc import Sequence

from shuttle.jobs.report import AttemptRecord, TaskCounts
from shuttle.jobs.state import StageState


def count_by_kind(
    stages: Sequence[StageState], timeline: Sequence[AttemptRecord]
) -> dict[str, TaskCounts]:
    """The counts for each kind of task, in the order that the kinds first ran."""
    counts = {}
    for kind in dict.fromkeys(stage.kind for stage in stages if stage.kind):
        of_kind = [stage for stage in stages if stage.kind == kind]
        records = [record for record in timeline if record.kind == kind]
        outcomes = Counter(record.outcome for record in records)
        seconds = [each.end - each.start for each in records if each.outcome == "successful"]
        counts[kind] = TaskCounts(
            total=sum(len(stage.sizes) for stage in of_kind),
            scheduled=len(records),
            successful=outcomes["successful"],
            failed=outcomes["failed"],
            killed=outcomes["killed"],
            average_seconds=statistics.fmean(seconds) if seconds else 0.0,
            resumed=sum(stage.resumed for stage in of_kind),
        )
    return counts
