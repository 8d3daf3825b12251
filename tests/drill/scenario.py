"""What a seed stands for: a sort, a cluster, and the faults that strike it."""

import random
from dataclasses import dataclass

CHUNKS = 12
DAMAGE = ("flip", "truncate", "delete")
# Each with its weight. A stopped worker wakes after the job, and a paused one during it. In a
# crash every process is killed, and the command is given again with --resume.
_MISHAPS = {"kill": 4, "stop": 2, "pause": 3, "retire": 3, "join": 2, "crash": 1.5}
_DISASTERS = {"full store": 3, "full output": 1, "stop all": 0.3, "interrupt": 0.5}
FAULTS = _MISHAPS | dict.fromkeys(DAMAGE, 2) | _DISASTERS
# About how many events each stage has: an attempt's launch is one, its return another.
_EVENTS = {"split": 1, "sort": 2 * CHUNKS, "pass": 4, "stage": 2, "merge": 8, "publish": 1}


@dataclass(frozen=True)
class Fault:
    """Strikes `delay` seconds after a stage's event number `event`."""

    kind: str
    stage: str
    event: int
    delay: float


@dataclass(frozen=True)
class Scenario:
    seed: int
    separate_stores: bool
    redundancy: int
    passes: bool
    flags: tuple[str, ...]
    stdin: bool
    stdout: bool
    faults: tuple[Fault, ...]

    @classmethod
    def of(cls, seed):
        dice = random.Random(seed)
        passes, stdin, stdout = (dice.random() < chance for chance in (0.35, 0.15, 0.25))
        stages = ["split", *["sort", "merge"] * 3, *["pass"] * 3 * passes]
        stages += [] if stdout else ["stage", "publish"]
        faults = []
        for kind in dice.choices(list(FAULTS), list(FAULTS.values()), k=dice.randint(1, 4)):
            stage = dice.choice(stages)
            # Nothing can take back an output that has appeared; a pipe cannot be resumed.
            too_late = stage == "publish" and kind in ("stop all", "interrupt")
            if too_late or (kind == "crash" and (stdin or stdout)):
                kind = "kill"
            delay = dice.choice([0, dice.random() * 0.02])
            faults.append(Fault(kind, stage, dice.randrange(_EVENTS[stage]), delay))
        flags = dice.choice([(), (), ("-u",), ("-n",), ("-r",)])
        separate, redundancy = dice.random() < 0.4, dice.choice([1, 1, 2])
        return cls(seed, separate, redundancy, passes, flags, stdin, stdout, tuple(faults))

    def data(self):
        """The input, and the output that it must give."""
        dice = random.Random(self.seed)
        numbers = [dice.randrange(30_000) * 1_000_000_007 for _ in range(20_000)]
        lines = [b"%d\n" % number for number in numbers]
        kept = set(lines) if "-u" in self.flags else lines
        ordered = sorted(kept, key=int if "-n" in self.flags else None, reverse="-r" in self.flags)
        return b"".join(lines), b"".join(ordered)
