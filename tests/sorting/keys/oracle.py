"""Each type of key in plain Python: a function from text to something that orders as it should."""

import re
from fractions import Fraction
from functools import cmp_to_key
from itertools import zip_longest

import numpy as np

_NUMBER = re.compile(rb"[ \t\n]*(-?)(\d*)(?:\.(\d*))?(.?)", re.DOTALL)
_FLOAT = re.compile(
    rb"\s*(?P<sign>[-+]?)(?:(?P<inf>inf)"
    rb"|0x(?=\.?[\da-f])(?P<hex>[\da-f]*\.?[\da-f]*)(?:p(?P<twos>[-+]?\d+))?"
    rb"|(?=\.?\d)(?P<decimal>\d*\.?\d*)(?:e(?P<tens>[-+]?\d+))?)",
    re.IGNORECASE,
)
_LONG_DOUBLE = np.finfo(np.longdouble)


def numeric(text: bytes) -> Fraction:
    sign, whole, fraction, _ = _NUMBER.match(text).groups(b"")
    return Fraction(int(sign + b"0" + whole + fraction), 10 ** len(fraction))


def human_numeric(text: bytes) -> tuple[int, Fraction]:
    units = [bytes([unit]) for unit in b"KMGTPEZY"]
    value, unit = numeric(text), _NUMBER.match(text)[4].replace(b"k", b"K")
    order = units.index(unit) + 1 if unit in units else 0
    return order * ((value > 0) - (value < 0)), value


def general_numeric(text: bytes) -> tuple[int, Fraction | float]:
    match = _FLOAT.match(text)
    if not match:
        return 0, 0
    value = float("inf")
    if not match["inf"]:
        whole, _, fraction = (match["hex"] or match["decimal"]).partition(b".")
        radix, base = (16, 2) if match["hex"] else (10, 10)
        power = max(-20_000, min(int(match["twos"] or match["tens"] or 0), 20_000))
        digits = Fraction(int(whole + fraction, radix), radix ** len(fraction))
        value = _rounded(digits * Fraction(base) ** power)
    return 1, -value if match["sign"] == b"-" else value


def _rounded(value: Fraction) -> Fraction | float:
    power = value.numerator.bit_length() - value.denominator.bit_length()
    power -= value < Fraction(2) ** power
    step = Fraction(2) ** (max(power, _LONG_DOUBLE.minexp) - _LONG_DOUBLE.nmant)
    value = round(value / step) * step
    return value if value < 2**_LONG_DOUBLE.maxexp else float("inf")


def month(text: bytes) -> int:
    names = b"JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC".split()
    name = text.lstrip(b" \t\n")[:3].upper()
    return names.index(name) + 1 if name in names else 0


def _version_parts(name: bytes) -> list[tuple[list[int], int]]:
    def rank(byte: int) -> int:
        return -1 if byte == ord("~") else byte if bytes([byte]).isalpha() else byte + 256

    pairs = re.findall(rb"(\D*)(\d*)", name)
    return [([*map(rank, text), 0], int(digits or 0)) for text, digits in pairs]


def _compare_versions(*names: bytes) -> int:
    kinds = [[b"", b".", b"..", name].index(name) + (name[:1] not in b".") for name in names]
    if kinds[0] != kinds[1]:
        return kinds[0] - kinds[1]
    stems = [re.sub(rb"(\.[A-Za-z~][A-Za-z0-9~]*)*\Z", b"", name) for name in names]
    for pair in stems, names:
        for ours, theirs in zip_longest(*map(_version_parts, pair), fillvalue=([0], 0)):
            if ours != theirs:
                return -1 if ours < theirs else 1
    return 0


ORACLES = {
    "": bytes,
    "n": numeric,
    "h": human_numeric,
    "g": general_numeric,
    "M": month,
    "V": cmp_to_key(_compare_versions),
}
