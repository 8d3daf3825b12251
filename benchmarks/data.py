"""Seeded inputs. Each generator gives the bytes of `count` more records, from record `first` on."""

import io

import numpy as np
import polars as pl

_LOT = 200_000
_LETTERS = np.frombuffer(b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz-_", "u1")
_SECTIONS = ["users", "orders", "products", "search", "carts", "reviews"]
_REGIONS = ["north", "south", "east", "west", "centre", "islands", "overseas"]


def generate(folder, generator, size):
    """The path of a file of about `size` bytes, made if it is not there."""
    path = folder / f"{generator.__name__}-{size}"
    if not path.exists():
        rng = np.random.default_rng(2027)
        draft = path.with_suffix(".draft")
        each = len(generator(rng, 0, 1000)) / 1000
        with open(draft, "wb") as file:
            for first in range(0, total := int(size / each), _LOT):
                file.write(generator(rng, first, min(_LOT, total - first)))
        draft.rename(path)
    return path


def random_lines(rng, first, count):
    lines = _LETTERS[np.frombuffer(rng.bytes(100 * count), "u1") & 63].reshape(count, 100)
    lines[:, -1] = ord("\n")
    return lines.tobytes()


def equal_lines(rng, first, count):
    return (b"x" * 99 + b"\n") * count


def log_lines(rng, first, count):
    """A day's requests: the date and the start of the URL are the same on every line."""
    frame = pl.DataFrame(
        {
            "time": pl.Series(rng.integers(0, 86_400_000, count) + 1_798_761_600_000),
            "section": pl.Series(_SECTIONS).gather(rng.integers(0, len(_SECTIONS), count)),
            "item": rng.zipf(1.2, count) % 1_000_000,
            "status": rng.choice([200, 200, 200, 304, 404], count),
        }
    )
    time = pl.col("time").cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%dT%H:%M:%S%.3fZ")
    line = "https://shop.example.com/api/v2/{}/{} {} GET {}"
    return _csv(frame.select(pl.format(line, "section", "item", time, "status")))


def int64_lines(rng, first, count):
    return _csv(pl.DataFrame({"n": rng.integers(-(2**63), 2**63, count)}))


def small_integer_lines(rng, first, count):
    return _csv(pl.DataFrame({"n": rng.integers(0, 10_000, count)}))


def sales(rng, first, count):
    """`id` and `customer` never repeat, so stable and unstable sorts by them agree."""
    row = np.arange(first, first + count, dtype=np.uint64)
    customer = pl.Series(row * np.uint64(0x9E3779B97F4A7C15) % np.uint64(2**44))
    return pl.DataFrame(
        {
            "region": pl.Series(_REGIONS).gather(rng.integers(0, len(_REGIONS), count)),
            "customer": "customer-" + customer.cast(pl.String),
            "id": (row * np.uint64(2_654_435_761) % np.uint64(2**32)).astype(np.int64),
            "quantity": rng.integers(1, 100, count),
            "note": pl.Series(_LETTERS[rng.integers(10, 62, (count, 36))].view("S36").ravel()).cast(
                pl.String
            ),
        }
    )


def sales_lines(rng, first, count):
    return _csv(sales(rng, first, count))


def _csv(frame):
    text = io.BytesIO()
    frame.write_csv(text, include_header=False, quote_style="never")
    return text.getvalue()
