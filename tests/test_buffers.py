"""Large buffers are used again, but never while anything refers to them."""

import importlib.util
import sys
import weakref

import numpy as np
import pytest

from shuttle.sizes import MIB


@pytest.fixture
def buffers():
    """Each test has a module of its own, as other threads may have buffers."""
    spec = importlib.util.find_spec("shuttle.buffers")
    spec.loader.exec_module(own := importlib.util.module_from_spec(spec))
    return own


@pytest.mark.parametrize("view", [lambda a: a[8:][8:].view(np.int64), lambda a: a[8:].data])
def test_a_buffer_is_used_again_once_its_last_view_is_gone(buffers, view):
    first = buffers.new_bytes(MIB)
    memory, kept = weakref.ref(first.base.obj), view(first)
    del first
    second = buffers.new_bytes(MIB)
    assert not np.shares_memory(second, kept)
    del kept
    assert buffers.new_bytes(MIB).base.obj is memory()
    del second
    assert memory() is None


def test_a_new_buffer_takes_the_place_of_idle_ones_that_do_not_fit(buffers):
    in_use, memory = buffers.new_bytes(MIB), weakref.ref(buffers.new_bytes(3 * MIB).base.obj)
    assert memory() is not None
    assert len(buffers.new_bytes(2 * MIB)) == 2 * len(in_use)
    assert memory() is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows freed pages as zeros")
def test_parts_are_freed_in_turn_and_never_while_in_use(buffers):
    whole = np.ones(20 * MIB, np.uint8)
    parts = dict(enumerate(buffers.freed_in_turn(np.split(whole, 4))))
    view = parts.pop(0)[-1:][:].data
    del parts[1]
    assert whole.all()
    del view
    assert not whole[2 * MIB : 8 * MIB].any()
    assert whole[10 * MIB :].all()


def test_parts_with_gaps_between_them_are_left_alone(buffers):
    whole = np.ones(20 * MIB, np.uint8)
    parts = buffers.freed_in_turn([whole[: 5 * MIB], whole[10 * MIB : 15 * MIB], whole[15 * MIB :]])
    del parts[:2]
    assert whole.all()
