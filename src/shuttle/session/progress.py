"""A job's progress bar."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shuttle import rpc
from shuttle.errors import ShuttleError

# A job that ends sooner than this pays nothing, not even for importing rich.
_DELAY = 0.5
_INTERVAL = 0.2
_PATIENCE = 2.0


@contextmanager
def progress_bar(master: rpc.Ref, job: str) -> Iterator[None]:
    """Show how far `job` is, if standard error is a terminal. The bar leaves no trace."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    over = threading.Event()
    thread = threading.Thread(target=_draw, args=(master, job, over), name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def _draw(master: rpc.Ref, job: str, over: threading.Event) -> None:
    if over.wait(_DELAY):
        return
    from rich import progress as rich
    from rich.console import Console

    bar = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TextColumn("{task.fields[detail]}"),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with bar:
        row, stage = bar.add_task("starting", total=None, detail=""), ""
        while not over.is_set():
            with suppress(ShuttleError):  # the thread that waits for the job will say what is wrong
                now = master.ask_sync("status", job, timeout=_PATIENCE).progress
                if now and now.kind:
                    if now.stage != stage:
                        stage = now.stage
                        bar.reset(row, description=stage)
                    done = now.bytes_done if now.bytes else now.tasks_done
                    total = now.bytes or now.tasks
                    bar.update(row, completed=done, total=total, detail=str(now))
            bar.refresh()
            over.wait(_INTERVAL)
