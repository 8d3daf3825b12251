"""Calls into kernels, and their vector code for this processor and for all others."""

import pickle
import platform
from typing import NamedTuple

import numba
import numpy as np
import pytest

from shuttle.kernels.intrinsics import load8, matches64
from shuttle.kernels.jit import kernel
from shuttle.sorting.kernels.entries import find_lines


@pytest.fixture
def compiled(monkeypatch):
    def compile_with(function, checked):
        monkeypatch.setattr(numba.config, "BOUNDSCHECK", int(checked))
        return numba.njit("int64(uint8[::1], int64)")(function)

    return compile_with


@pytest.mark.parametrize("checked", [False, True])
def test_each_form_finds_the_same_bytes(compiled, checked):
    find = compiled(lambda data, at: matches64(data, at, 200), checked)
    (code,) = find.inspect_llvm().values()
    assert ("neon" in code.partition("attributes #")[0]) == (
        platform.machine() in ("aarch64", "arm64") and not checked
    )
    data = np.random.default_rng(0).choice(np.array([0, 72, 200, 255], np.uint8), 500)
    for at in range(len(data) - 63):
        expected = np.packbits(data[at : at + 64] == 200, bitorder="little").view(np.int64)
        assert find(data, at) == expected[0]


def test_a_checked_kernel_refuses_to_read_past_its_array(compiled):
    load = compiled(lambda data, at: load8(data, at), True)
    assert load(np.ones(9, np.uint8), 1) == 0x0101010101010101
    with pytest.raises(IndexError):
        load(np.ones(9, np.uint8), 2)


class Pair(NamedTuple):
    table: np.ndarray
    scale: float


def test_a_kernel_takes_and_gives_every_kind_of_value(monkeypatch):
    monkeypatch.setattr("shuttle.kernels.machine_code._folders", list)
    monkeypatch.setattr("shuttle.kernels.machine_code.writable_folder", lambda: None)

    @kernel
    def mixed(pair, place, flag):
        return pair.table[place[0], place[1]], flag, pair.scale * len(pair.table), np.uint64(-1)

    table = np.arange(-12, 12, dtype=np.int16).reshape(4, 6)
    table.flags.writeable = False
    assert mixed(Pair(table, 0.5), (1, np.int32(2)), np.True_) == (-4, True, 2.0, 2**64 - 1)
    assert mixed(Pair(table[::2, ::-1], 0.25), (1, 2), False) == (3, False, 0.5, 2**64 - 1)
    with pytest.raises(TypeError, match="cannot take a str"):
        mixed("text")
    assert pickle.loads(pickle.dumps(find_lines)) is find_lines
