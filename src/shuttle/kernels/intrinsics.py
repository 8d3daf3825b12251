"""Every unsafe memory access of the kernels.

Positions are never negative, which spares Numba's wrap-around test. Words are int64
throughout, because Numba turns a mix of signed and unsigned integers into floats.
With `NUMBA_BOUNDSCHECK=1` each access is checked against its array, and Arm runs the code of
all other processors, so that any machine can test it.
"""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_POINTER = _I8.as_pointer()
_FALSE = ir.IntType(1)(0)


class _Call:
    """One use of an intrinsic: its arguments, with integers widened to int64, and a builder."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        self.kinds, self.result, self.values = signature.args, signature.return_type, values

    def array(self, argument: int) -> Any:
        make = self.context.make_array(self.kinds[argument])
        return make(self.context, self.builder, self.values[argument])

    def pointer(self, argument: int, count: Any = None) -> Any:
        """The address of `count` items of an array, at the position in the next argument."""
        array, position = self.array(argument), self.values[argument + 1]
        if count is not None and self.context.enable_boundscheck:
            past = self.builder.icmp_signed(">", self.builder.add(position, count), array.nitems)
            before = self.builder.icmp_signed("<", self.builder.or_(position, count), _I64(0))
            with self.builder.if_then(self.builder.or_(past, before), likely=False):
                self.context.call_conv.return_user_exc(self.builder, IndexError, ("out of bounds",))
        return self.builder.gep(array.data, [position])

    def span(self, argument: int, width: int) -> Any:
        """A pointer to `width` bytes of a byte array, as one integer."""
        pointer = self.pointer(argument, _I64(width))
        return self.builder.bitcast(pointer, ir.IntType(8 * width).as_pointer())

    def function(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        module = self.builder.module
        declared = module.globals.get(name) or ir.Function(module, kind, name)
        return self.builder.call(declared, arguments)


class _Intrinsic:
    """A function that compiled code can call, which `emit` writes in LLVM's own terms."""

    def __init__(self, result: str, emit: Callable[[_Call], Any]) -> None:
        self._result, self._emit = result, emit

    @functools.cached_property
    def _numba_type_(self) -> Any:
        from shuttle.kernels.compiler import intrinsic_type

        emit = self._emit
        return intrinsic_type(emit.__name__, self._result, lambda *use: emit(_Call(*use)))


def _lowered(result: str = "") -> Callable[[Callable[[_Call], Any]], Any]:
    return functools.partial(_Intrinsic, result)


@_lowered("word")
def get(call: _Call) -> Any:
    """get(array, position): the item, as an int64."""
    item = call.builder.load(call.pointer(0, _I64(1)))
    return call.context.cast(call.builder, item, call.kinds[0].dtype, call.result)


@_lowered()
def put(call: _Call) -> None:
    """put(array, position, value): store the value, cut to the item's width."""
    item = call.context.cast(call.builder, call.values[2], call.kinds[2], call.kinds[0].dtype)
    call.builder.store(item, call.pointer(0, _I64(1)))


@_lowered("word")
def load8(call: _Call) -> Any:
    """load8(bytes, position): eight bytes, the first in the lowest bits."""
    return call.builder.load(call.span(0, 8), align=1)


@_lowered()
def store8(call: _Call) -> None:
    """store8(bytes, position, word): the reverse of `load8`."""
    call.builder.store(call.values[2], call.span(0, 8), align=1)


@_lowered("word")
def load4(call: _Call) -> Any:
    """load4(bytes, position): four bytes, unsigned."""
    return call.builder.zext(call.builder.load(call.span(0, 4), align=1), _I64)


@_lowered()
def store4(call: _Call) -> None:
    """store4(bytes, position, word): the reverse of `load4`."""
    call.builder.store(call.builder.trunc(call.values[2], _I32), call.span(0, 4), align=1)


@_lowered()
def copy(call: _Call) -> None:
    """copy(target, position, source, position, count): `memcpy` between arrays of one type."""
    count = call.values[4]
    size = call.builder.mul(count, _I64(call.kinds[0].dtype.bitwidth // 8))
    places = (call.builder.bitcast(call.pointer(array, count), _POINTER) for array in (0, 2))
    memcpy = call.builder.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, _I64])
    call.builder.call(memcpy, [*places, size, _FALSE])


@_lowered("word")
def find(call: _Call) -> Any:
    """find(bytes, start, end, byte): where `byte` first is in `[start, end)`, or `end`."""
    builder, (_, start, end, byte) = call.builder, call.values
    count = builder.sub(end, start)
    first = call.pointer(0, count)
    found = call.function("memchr", _POINTER, first, builder.trunc(byte, _I32), count)
    distance = builder.sub(builder.ptrtoint(found, _I64), builder.ptrtoint(first, _I64))
    is_absent = builder.icmp_unsigned("==", found, _POINTER(None))
    return builder.select(is_absent, end, builder.add(start, distance))


@_lowered("word")
def matches64(call: _Call) -> Any:
    """matches64(bytes, position, byte): bit i tells whether `bytes[position + i]` is `byte`."""
    builder, vector = call.builder, ir.VectorType(_I8, 64)
    loaded = builder.load(builder.bitcast(call.span(0, 64), vector.as_pointer()), align=1)
    one = builder.insert_element(vector(None), builder.trunc(call.values[2], _I8), _I32(0))
    every = builder.shuffle_vector(one, one, ir.VectorType(_I32, 64)(None))
    equal = builder.icmp_unsigned("==", loaded, every)
    is_arm = builder.module.triple.startswith(("aarch64", "arm64"))
    if not is_arm or call.context.enable_boundscheck:
        return builder.bitcast(equal, _I64)
    # Arm has no instruction for that cast, and LLVM's stand-in takes twice as long as this one.
    bits = builder.and_(builder.sext(equal, vector), vector([1 << i % 8 for i in range(64)]))
    lanes = [ir.VectorType(_I32, 16)(list(range(i, i + 16))) for i in range(0, 64, 16)]
    a, b, c, d = (builder.shuffle_vector(bits, bits, each) for each in lanes)
    add_pairs = functools.partial(call.function, "llvm.aarch64.neon.addp.v16i8", a.type)
    sums = add_pairs(add_pairs(a, b), add_pairs(c, d))
    halves = builder.bitcast(add_pairs(sums, sums), ir.VectorType(_I64, 2))
    return builder.extract_element(halves, _I32(0))


@_lowered("word")
def digits16(call: _Call) -> Any:
    """digits16(bytes, position): the value of 16 decimal digits; negative if any is no digit."""
    builder, vector = call.builder, ir.VectorType(_I8, 16)
    loaded = builder.load(builder.bitcast(call.span(0, 16), vector.as_pointer()), align=1)
    value = builder.sub(loaded, vector([ord("0")] * 16))
    greatest = call.function("llvm.vector.reduce.umax.v16i8", _I8, value)
    for bits, lanes, base in ((8, 8, 10), (16, 4, 100), (32, 2, 10_000)):
        # Neighbours join: the first, in the low half of a lane, times the base, plus the second.
        wide = ir.VectorType(ir.IntType(2 * bits), lanes)
        pairs = builder.bitcast(value, wide)
        first = builder.and_(pairs, wide([(1 << bits) - 1] * lanes))
        value = builder.add(
            builder.mul(first, wide([base] * lanes)), builder.lshr(pairs, wide([bits] * lanes))
        )
    high, low = (builder.extract_element(value, _I32(i)) for i in range(2))
    whole = builder.add(builder.mul(high, _I64(10**8)), low)
    return builder.select(builder.icmp_unsigned(">", greatest, _I8(9)), _I64(-1), whole)


@_lowered()
def prefetch(call: _Call) -> None:
    """prefetch(array, position): start loading this cache line. Any position is safe."""
    pointer = call.builder.bitcast(call.pointer(0), _POINTER)
    call.function("llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))


@_lowered("bytes")
def bytes_at(call: _Call) -> Any:
    """bytes_at(address, count): an array over memory that the caller keeps alive."""
    array = call.context.make_array(call.result)(call.context, call.builder)
    data = call.builder.inttoptr(call.values[0], _POINTER)
    call.context.populate_array(
        array, data=data, shape=[call.values[1]], strides=[_I64(1)], itemsize=_I64(1), meminfo=None
    )
    return array._getvalue()


@_lowered("word")
def swap_bytes(call: _Call) -> Any:
    """swap_bytes(word): turns a `load8` into a word that compares as its bytes do."""
    return call.builder.bswap(call.values[0])


@_lowered("word")
def leading_zeros(call: _Call) -> Any:
    """leading_zeros(word): 64 for zero."""
    return call.builder.ctlz(call.values[0], _FALSE)


@_lowered("word")
def trailing_zeros(call: _Call) -> Any:
    """trailing_zeros(word): 64 for zero."""
    return call.builder.cttz(call.values[0], _FALSE)


@_lowered("word")
def shift_right(call: _Call) -> Any:
    """shift_right(word, bits): shifts zeros in. `bits` is below 64."""
    return call.builder.lshr(*call.values)


@_lowered("word")
def divide(call: _Call) -> Any:
    """divide(word, divisor): unsigned, so a constant divisor becomes one multiplication."""
    return call.builder.udiv(*call.values)


@_lowered("word")
def choose(call: _Call) -> Any:
    """choose(condition, word, other): a conditional move, for tests that cannot be predicted."""
    condition, word, other = call.values
    chosen = call.builder.select(call.builder.icmp_signed("!=", condition, _I64(0)), word, other)
    chosen.set_metadata("unpredictable", call.builder.module.add_metadata([]))
    return chosen


@_lowered("word")
def count_ones(call: _Call) -> Any:
    """count_ones(word): how many bits are set."""
    return call.builder.ctpop(call.values[0])


@_lowered("word")
def plus(call: _Call) -> Any:
    """plus(word, other): wraps around. Numba's `+` lets the compiler assume that it never does."""
    return call.builder.add(*call.values)


@_lowered("word")
def minus(call: _Call) -> Any:
    """minus(word, other): wraps around, like `plus`."""
    return call.builder.sub(*call.values)


@_lowered("word")
def times(call: _Call) -> Any:
    """times(word, other): wraps around, like `plus`."""
    return call.builder.mul(*call.values)


@_lowered("word")
def folded_product(call: _Call) -> Any:
    """folded_product(word, other): the xor of the two halves of their unsigned 128-bit product."""
    builder, wide = call.builder, ir.IntType(128)
    product = builder.mul(*(builder.zext(value, wide) for value in call.values))
    return builder.trunc(builder.xor(product, builder.lshr(product, wide(64))), _I64)
