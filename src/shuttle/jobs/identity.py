"""What makes two jobs the same job, so that one can resume the other."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Identity:
    """A job's command and target find its journal, and its facts must match to resume it.

    All of it is stored and shown, so none of it may be secret.
    """

    command: str
    """Such as `sort`."""
    target: str
    """Where the output goes."""
    facts: Mapping[str, str] = field(default_factory=dict)
    """Each input's version and each option that shapes the output, under a name for people."""

    @property
    def prefix(self) -> str:
        """How the id of every job with this command and target begins."""
        digest = hashlib.sha256(self.target.encode(errors="surrogatepass")).hexdigest()
        return f"{self.command}-{digest[:8]}-"

    def new_id(self) -> str:
        """A job id that no other job has, not even an identical one."""
        return self.prefix + secrets.token_hex(4)

    def changes_since(self, earlier: "Identity") -> list[str]:
        """Each fact that differs, in words."""
        changes = []
        for name in {**earlier.facts, **self.facts}:
            before, now = earlier.facts.get(name), self.facts.get(name)
            if before is None:
                changes.append(f"{name} is new")
            elif now is None:
                changes.append(f"{name} is gone")
            elif before != now:
                changes.append(f"{name} was {before} and is now {now}")
        return changes
