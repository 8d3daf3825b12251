"""The outputs that attempts were told to stage, named without any pickle. This blocks."""

import os
from typing import NamedTuple

from shuttle.storage import Location
from shuttle.storage.store import scratch_beside


class Draft(NamedTuple):
    """What `storage.stage(output, token, ...)` makes, if it ever runs."""

    output: Location
    token: str

    def discard(self) -> None:
        """Remove it, unless it was published. Safe to repeat."""
        target = self.output
        if target.is_local and os.path.islink(target.path):
            target = target.with_path(os.path.realpath(target.path))
        target.store.discard(scratch_beside(target, self.token))
