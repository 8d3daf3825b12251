"""A report as HTML: a table, and a timeline of the attempts on each worker.

Notebooks strip style sheets, so styles are inline. Text takes the page's colour, and the bars'
colours show on light and dark alike.
"""

from __future__ import annotations

import html
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shuttle.jobs.report import AttemptRecord, Outcome, Report

# Told apart by height too, and drawn in this order so that a failure is never hidden.
_LOOKS: dict[Outcome, tuple[str, int]] = {
    "successful": ("#4c8fd6", 14),
    "killed": ("#e0a22e", 8),
    "failed": ("#e5484d", 18),
}
_LANE = 20  # pixels
_MOST_LANES = 4  # of a worker; more threads than this share them
_MOST_WORKERS = 32
_MOST_BARS = 1500
_MOST_NOTES = 20
_MOST_TEXT = 300
_CELL = "text-align:left;padding:2px 12px 2px 0"


@dataclass
class _Bar:
    first: AttemptRecord
    lane: int
    start: float
    end: float
    attempts: int = 1


def render(report: Report) -> str:
    if report.detached:
        return f"<p>Job {_text(report.job)} is running on its cluster.</p>"
    rows = report.rows() + [("Note", note) for note in report.notes[:_MOST_NOTES]]
    table = "".join(
        f'<tr><th style="{_CELL}">{_text(label)}</th><td style="{_CELL}">{_text(text)}</td></tr>'
        for label, text in rows
    )
    timeline = "".join(_timeline(report.attempts)) if report.attempts else ""
    # The classes keep Jupyter from reading the dollars in a file's name as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f'<table style="margin:0;table-layout:auto">{table}</table>{timeline}</div>'
    )


def _timeline(attempts: Sequence[AttemptRecord]) -> Iterator[str]:
    span = max(max(attempt.end for attempt in attempts), 1e-3)
    workers = _by_worker(attempts)
    counts = Counter(attempt.outcome for attempt in attempts)
    yield '<div style="margin-top:12px;max-width:900px;font-size:12px"><div>Attempts:'
    for outcome, (colour, height) in _LOOKS.items():
        swatch = f"width:14px;height:{height * 2 // 3}px;background:{colour};margin:0 4px 0 12px"
        yield f'<span style="display:inline-block;{swatch}"></span>{counts[outcome]:,} {outcome}'
    yield "</div>"
    for worker, own in workers.items():
        bars = _bars(own, span, _MOST_BARS // len(workers))
        height = _LANE * (1 + max(bar.lane for bar in bars))
        track = f"position:relative;height:{height}px;background:rgba(128,128,128,.14)"
        yield _row(_text(worker), track, "".join(_draw(bar, span) for bar in bars))
    ticks = "".join(f"<span>{span * quarter / 4:.3g} s</span>" for quarter in range(5))
    yield _row("", "display:flex;justify-content:space-between", ticks) + "</div>"


def _row(label: str, style: str, content: str) -> str:
    return (
        '<div style="display:flex;align-items:center;margin-top:3px">'
        f'<div style="width:160px;overflow-wrap:anywhere">{label}</div>'
        f'<div style="flex:1;{style}">{content}</div></div>'
    )


def _by_worker(attempts: Sequence[AttemptRecord]) -> dict[str, list[AttemptRecord]]:
    """In order of start. If there are too many workers, those with the fewest mishaps share."""
    mishaps: Counter[str] = Counter()
    for attempt in attempts:
        mishaps[attempt.worker] += attempt.outcome != "successful"
    shown = {worker for worker, _ in mishaps.most_common(_MOST_WORKERS)}
    others = f"{len(mishaps) - len(shown):,} other workers"
    rows = defaultdict(list)
    for attempt in sorted(attempts, key=lambda attempt: attempt.start):
        rows[attempt.worker if attempt.worker in shown else others].append(attempt)
    return {name: rows[name] for name in sorted(rows, key=lambda name: (name == others, name))}


def _bars(attempts: list[AttemptRecord], span: float, most: int) -> list[_Bar]:
    """A bar for each attempt; or, above `most`, for each outcome in each slice of the time."""
    bars: list[_Bar] = []
    if len(attempts) <= most:
        free = [0.0] * _MOST_LANES
        for attempt in attempts:
            # A worker's clock and the master's differ a little, so neighbours may seem to overlap.
            fits = (lane for lane, at in enumerate(free) if at <= attempt.start + span / 200)
            lane = next(fits, free.index(min(free)))
            free[lane] = attempt.end
            bars.append(_Bar(attempt, lane, attempt.start, attempt.end))
    else:
        slices: dict[tuple[Outcome, int], _Bar] = {}
        for attempt in attempts:
            key = attempt.outcome, int(attempt.start / span * (most // len(_LOOKS)))
            bar = slices.setdefault(key, _Bar(attempt, 0, attempt.start, attempt.end, 0))
            bar.end, bar.attempts = max(bar.end, attempt.end), bar.attempts + 1
        bars = list(slices.values())
    return sorted(bars, key=lambda bar: list(_LOOKS).index(bar.first.outcome))


def _draw(bar: _Bar, span: float) -> str:
    first = bar.first
    colour, height = _LOOKS[first.outcome]
    title = f"{bar.attempts:,} {first.outcome}"
    if bar.attempts == 1:
        title = f"{first.stage} {first.task}: {first.outcome}, {bar.end - bar.start:.3f} s"
        title += f" ({first.reason[:100]})" if first.reason else ""
    place = (
        f"left:{bar.start / span:.2%};width:calc({(bar.end - bar.start) / span:.2%} - 1px);"
        f"min-width:2px;top:{bar.lane * _LANE + (_LANE - height) // 2}px;height:{height}px"
    )
    return (
        f'<div title="{_text(title)}" style="position:absolute;{place};background:{colour}"></div>'
    )


def _text(text: str) -> str:
    """As text, whatever a file was named: bytes that are not UTF-8 would break a notebook."""
    cut = text if len(text) <= _MOST_TEXT else text[:_MOST_TEXT] + "…"
    return html.escape(cut.encode(errors="backslashreplace").decode())
