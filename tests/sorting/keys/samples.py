"""Seeded text that is awkward for each type of key, and GNU sort to order it."""

import os
import subprocess
from collections.abc import Callable, Sequence
from random import Random

import pytest


def gnu_sort(arguments: Sequence[str], data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    environment = {"PATH": os.environ["PATH"], "LC_ALL": "C"}
    return subprocess.run(["sort", *arguments], input=data, capture_output=True, env=environment)


def _gnu_version() -> str:
    title = gnu_sort(["--version"]).stdout.decode().partition("\n")[0]
    return title.split()[-1] if "GNU" in title else ""


GNU_VERSION = _gnu_version()
needs_gnu_sort = pytest.mark.skipif(not GNU_VERSION, reason="GNU sort is not installed")


def _digits(random: Random) -> str:
    count = random.choice([0, 1, 1, 1, 2, 3, 7, 8, 9, 16, 17, 18, 19, 20, 21, 33, 34, 35, 79, 80])
    style = random.choice(["0123456789", "0123456789", "09", "0", "9", "01"])
    return "".join(random.choices(style, k=count))


def text(random: Random) -> str:
    # Not 0x80, which GNU sort takes for a thousands separator where `char` is signed.
    alphabet = random.choice(["ab", "aAbBzZ@[`{", "a\0\1\2", "a1 \t,.-:", "a\x7f\x81\xe1\xff_ \r"])
    return "".join(random.choices(alphabet, k=random.choice([0, 1, 2, 3, 7, 8, 15, 16, 17, 70])))


def number(random: Random) -> str:
    if random.random() < 0.1:
        return str(random.choice([1, -1]) * (2 ** random.randrange(66) + random.randint(-1, 1)))
    sign = random.choice(["", "", "", "-", "-", " ", "\t -", "+", "--", "- "])
    fraction = random.choice(["", "", "." + _digits(random)])
    return sign + _digits(random) + fraction + random.choice(["", "", "", "x", ".5", ",0", "e3"])


def size(random: Random) -> str:
    return number(random) + random.choice(["", " K", *"kKmMgGTPeEZYb"])


_SPECIAL_FLOATS = """
inf -inf +Infinity INFx in na 0x 0x. 0xg 0x10 16 -0X1.8p1 -3 0x.8 0.5 0x1p-16445 0x1p-16494
0x1p99999 1e 1e+ .e1 . -0 0e99999999999999999999 1e99999999999999999999 1e-99999999999999999999
1e0000000000000000000001 10 1.18e4932 1.19e4932 1.2e4932 1e-4940 1.00000000001e-4940 3e-4951
4e-4951 6e-4966 7e-4966 1e-5000 00x1 0.1 0x1.999999999999999ap-4
0x1.999999999999999999999999999ap-4
"""


def floating(random: Random) -> str:
    kind = random.random()
    if kind < 0.25:
        return random.choice(["", "", " ", "\v\r"]) + random.choice(_SPECIAL_FLOATS.split())
    if kind < 0.5:
        # Neighbours at the edge of what either kind of long double tells apart.
        length = random.choice([16, 17, 18, 19, 31, 32, 33, 34])
        lead = random.choice(["1.0", "4.9", "5.1", "5.2", "8.9", "9.2", "9.3", "9.9"])
        return f"{lead}{lead[-1] * (length - 2)}{random.randrange(10)}e{random.choice([0, 3, 27])}"
    power = random.choice([0, 1, 2, 59, 60, 61, 62, 300, 4900, 4914, 4931])
    return number(random) + random.choice(["", f"e{power}", f"E-{power}", f"e+{power}"])


def version(random: Random) -> str:
    pieces = [*"..~-_aZb001\0\xe9", "10", "007", "256", ".tar", ".gz", ".7z", "9" * 19, "1" * 21]
    name = "".join(random.choices(pieces, k=random.randrange(6)))
    # Releases of GNU sort differ on whether all of a name like `.a` is a suffix.
    return name if GNU_VERSION == "9.1" else name.replace("\0", "").lstrip(".")


def month(random: Random) -> str:
    names = "jan FEB March apr MAY jUn jul aug sept oct nov dec ja j\x01n *an xjan"
    return random.choice(["", "", " ", "\t "]) + random.choice(["", *names.split()])


FIELDS: dict[str, Callable[[Random], str]] = {
    "": text,
    "n": number,
    "h": size,
    "g": floating,
    "V": version,
    "M": month,
}


def _letters(random: Random, kind: str) -> str:
    extras = "bfr" + ("di" if kind in ("", "V") else "")
    return kind + "".join(letter for letter in extras if random.random() < 0.2)


def _key(random: Random, kind: str) -> str:
    field = random.choice([1, 1, 2, 2, 3, 5])
    start = f"{field}{random.choice(['', '', '', '.1', '.2', '.9'])}"
    letters = _letters(random, kind) if random.random() < 0.7 else ""
    if random.random() < 0.25:
        return start + letters
    end = f"{max(field + random.choice([0, 0, 0, 1, -1]), 1)}"
    end += random.choice(["", "", "", ".0", ".1", ".3", ".20"])
    cut = random.randint(0, len(letters))
    return f"{start}{letters[:cut]},{end}{letters[cut:]}"


class Case:
    """Random keys, and lines whose fields suit them and often tie."""

    def __init__(self, random: Random, zero_terminated: bool) -> None:
        self._random = random
        kinds = random.choices(list(FIELDS), k=random.choice([1, 1, 2]))
        self.terminator = b"\0" if zero_terminated else b"\n"
        self.separator = random.choice([None, None, None, ",", ",", " ", "\t", ".", "0", r"\0"])
        self.letters = _letters(random, random.choice(["", kinds[0]]))
        self.keys = [_key(random, random.choice(kinds)) for _ in range(random.randrange(4))]
        self._fields = [FIELDS[random.choice(kinds)](random) for _ in range(random.choice([3, 30]))]

    @property
    def flags(self) -> list[str]:
        flags = [f"-{letter}" for letter in self.letters] + [f"-k{key}" for key in self.keys]
        flags += ["-t", self.separator] if self.separator else []
        return flags + (["-z"] if self.terminator == b"\0" else [])

    def lines(self, count: int) -> list[bytes]:
        return [self._line().encode("latin-1").replace(self.terminator, b"") for _ in range(count)]

    def _line(self) -> str:
        gap = self.separator or self._random.choice([" ", " ", "\t", "  ", " \n", "\n"])
        fields = self._random.choices(self._fields, k=self._random.randrange(6))
        return gap.replace(r"\0", "\0").join(fields)
