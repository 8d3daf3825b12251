"""Seeded records. Each generator gives `count` more, from record `first` on.

Lines come as bytes, and tables as frames. Keys tie only where whole records do, so that stable and
unstable sorts agree.
"""

import functools
import io
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import polars as pl

_LETTERS = np.frombuffer(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz-_", "u1")
_SECTIONS = ["users", "orders", "products", "search", "carts", "reviews"]
_REGIONS = ["north", "south", "east", "west", "centre", "islands", "overseas"]
_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_NEW_YEAR = 1_798_761_600_000  # in milliseconds


def random_lines(rng, first, count):
    return _random_lines(rng, count, 100)


def long_lines(rng, first, count):
    return b"".join(_random_lines(rng, 1, size) for size in rng.integers(20_000, 200_000, count))


def short_lines(rng, first, count):
    words = _words(rng, count, 6).str.head(pl.Series(rng.integers(1, 7, count)))
    return _lines("{}", words)


def equal_lines(rng, first, count):
    return (b"x" * 99 + b"\n") * count


def few_lines(rng, first, count):
    return _lines("{}", _vocabulary().gather(rng.integers(0, 20, count)) + " was seen at the gate")


def zipf_lines(rng, first, count):
    words = (_vocabulary().gather(rng.zipf(1.3, count) % 100_000) for _ in range(4))
    return _lines("{} {} {} {}", *words)


def prefixed_lines(rng, first, count):
    folder = "/srv/archive/observatory/instruments/wide-field-camera/calibrated" * 3
    return _lines(folder + "/night-{}/{}.fits", rng.integers(0, 30, count), _words(rng, count, 8))


def log_lines(rng, first, count):
    """A day's requests: the date and the start of the URL are the same on every line."""
    time = pl.Series(rng.integers(0, 86_400_000, count) + _NEW_YEAR).cast(pl.Datetime("ms"))
    return _lines(
        "https://shop.example.com/api/v2/{}/{} {} GET {}",
        _pick(rng, _SECTIONS, count),
        rng.zipf(1.2, count) % 1_000_000,
        time.dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ"),
        rng.choice([200, 200, 200, 304, 404], count),
    )


def late_lines(rng, first, count):
    """A log in the order of its times, but for lines that came up to a second late."""
    ticks = np.arange(first, first + count) * 3 - rng.integers(0, 1000, count) + _NEW_YEAR
    time = pl.Series(ticks).cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ")
    return _lines("{} GET /{}/{}", time, _pick(rng, _SECTIONS, count), _words(rng, count, 40))


def int64_lines(rng, first, count):
    return _lines("{}", rng.integers(-(2**63), 2**63, count))


def small_integer_lines(rng, first, count):
    return _lines("{}", rng.integers(0, 10_000, count))


def decimal_lines(rng, first, count):
    return _lines("{}.{}", rng.integers(1, 10**7, count), rng.integers(1000, 10_000, count))


def float_lines(rng, first, count):
    digits = rng.integers(1, 10, count), rng.integers(10**7, 10**8, count)
    return _lines("{}.{}e{}", *digits, rng.integers(-30, 30, count))


def size_lines(rng, first, count):
    """As `du -h` prints them."""
    sizes = rng.integers(1, 1000, count), _pick(rng, "KMGT", count)
    return _lines("{}{}\t./{}/{}", *sizes, _pick(rng, _SECTIONS, count), _words(rng, count, 12))


def version_lines(rng, first, count):
    numbers = (rng.integers(0, most, count) for most in (12, 40, 300))
    return _lines("{}-{}.{}.{}.tar.gz", _vocabulary().gather(rng.integers(0, 999, count)), *numbers)


def month_lines(rng, first, count):
    day = _pick(rng, _MONTHS, count), rng.integers(1, 29, count)
    return _lines("{} {} host daemon: {}", *day, _words(rng, count, 30))


def binary_records(rng, first, count):
    """Of 100 bytes, as in the Sort Benchmark."""
    return rng.bytes(100 * count)


def sales(rng, first, count):
    row = np.arange(first, first + count, dtype=np.uint64)
    customer = pl.Series(row * np.uint64(0x9E3779B97F4A7C15) % np.uint64(2**44))
    return pl.DataFrame(
        {
            "region": _pick(rng, _REGIONS, count),
            "customer": "customer-" + customer.cast(pl.String),
            "id": _ids(first, count),
            "quantity": rng.integers(1, 100, count),
            "note": _words(rng, count, 36),
        }
    )


def sales_lines(rng, first, count):
    return _text(sales(rng, first, count))


def reviews(rng, first, count):
    """With dates, and with text that needs quotes."""
    time = pl.Series(_ids(first, count) * 1000).cast(pl.Datetime("ms"))
    words = [_vocabulary().gather(rng.integers(0, 5000, count)) for _ in range(3)]
    return pl.DataFrame(
        {
            "id": np.arange(first, first + count),
            "time": time.dt.to_string("%Y-%m-%d %H:%M:%S"),
            "text": words[0] + ', "' + words[1] + '"\n' + words[2] + ", and that is all",
        }
    )


def wide(rng, first, count):
    """A hundred columns."""
    numbers = {f"n{i}": rng.integers(0, 10**6, count) for i in range(79)}
    texts = {f"t{i}": _vocabulary().gather(rng.integers(0, 999, count)) for i in range(20)}
    return pl.DataFrame(numbers | {"id": _ids(first, count)} | texts)


def lineitem(rng, first, count):
    """TPC-H's rows at scale 1, and after them the same with later orders."""
    laps, rows = np.divmod(np.arange(first, first + count), len(_lineitem()))
    return _lineitem()[rows].with_columns(pl.col("l_orderkey") + pl.Series(laps * 10**7))


@functools.cache
def _lineitem():
    command = [Path(sys.executable).with_name("tpchgen-cli"), "parquet", "--tables", "lineitem"]
    rows = pl.read_parquet(subprocess.check_output([*command, "--stdout", "--quiet"]))
    return rows.cast({pl.Int32: pl.Int64}).with_columns(pl.exclude(pl.Int64).cast(pl.String))


def real_text():
    """The lines of this machine's package indexes and sources, file by file. They may run out."""
    patterns = {
        "/var/lib/dpkg": "status",
        "/usr/include": "**/*.h",
        sysconfig.get_path("stdlib"): "**/*.py",
        sys.prefix: "**/*.py",
    }
    for root, pattern in patterns.items():
        for path in sorted(Path(root).glob(pattern)):
            text = path.read_bytes() if path.is_file() else b""
            # The peers take only UTF-8, and give these bytes a meaning.
            text = text.decode(errors="ignore").encode().translate(None, b"\0\r\x1f")
            yield text.removesuffix(b"\n") + b"\n"


def _random_lines(rng, count, size):
    lines = _LETTERS[np.frombuffer(rng.bytes(size * count), "u1") & 63].reshape(count, size)
    lines[:, -1] = ord("\n")
    return lines.tobytes()


def _ids(first, count):
    row = np.arange(first, first + count, dtype=np.uint64)
    return (row * np.uint64(2_654_435_761) % np.uint64(2**32)).astype(np.int64)


def _pick(rng, choices, count):
    return pl.Series(list(choices)).gather(rng.integers(0, len(choices), count))


def _words(rng, count, size):
    letters = _LETTERS[rng.integers(10, 62, (count, size), np.uint8)]
    return pl.Series(letters.view(f"S{size}").ravel()).cast(pl.String)


@functools.cache
def _vocabulary():
    rng = np.random.default_rng(0)
    return _words(rng, 100_000, 12).str.head(pl.Series(rng.integers(3, 13, 100_000)))


def _lines(pattern, *columns):
    return _text(pl.select(pl.format(pattern, *map(pl.Series, columns))))


def _text(frame):
    text = io.BytesIO()
    frame.write_csv(text, include_header=False, quote_style="never")
    return text.getvalue()
