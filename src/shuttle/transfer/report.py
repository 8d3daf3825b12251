"""What a copy says about itself."""

from dataclasses import dataclass, field

from shuttle.jobs import Report, TaskCounts
from shuttle.sizes import format_size


@dataclass(frozen=True, kw_only=True)
class CopyReport(Report):
    """`files` and `bytes` count what was written, or in a dry run what would be."""

    sources: tuple[str, ...]
    destination: str
    files: int
    bytes: int
    parts: int
    skipped: int
    planned: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    """In a dry run, each source file and its target."""

    @property
    def copy_tasks(self) -> TaskCounts:
        return self.tasks.get("copy", TaskCounts())

    def rows(self) -> list[tuple[str, str]]:
        names = self.sources[0] if len(self.sources) == 1 else f"{len(self.sources):,} sources"
        skipped = f", {self.skipped:,} skipped as unchanged" if self.skipped else ""
        return [
            ("Source", names),
            ("Destination", self.destination),
            ("Files", f"{self.files:,} ({format_size(self.bytes)}){skipped}"),
            ("Parts", f"{self.parts:,}"),
            *super().rows(),
            ("Throughput", f"{format_size(self.bytes / max(self.seconds, 1e-9))}/s"),
        ]
