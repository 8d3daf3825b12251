"""Turns a kernel into machine code that needs nothing of Numba to load or to run.

Left to itself, Numba would optimize each helper and make machine code of it, once for each
constant that it is given. Here a helper is read once, and only whole kernels are built.
"""

import ctypes
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils, codegen, compiler, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from shuttle.kernels.machine_code import Code

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORDS = _I64.as_pointer()
_NUMBERS = {bool: types.boolean, int: types.int64, float: types.float64}

# The words after Python's header in an array object, which NumPy's C interface fixes.
_DATA, _SHAPE, _STRIDES = (object.__basicsize__ // 8 + word for word in (0, 2, 3))

# For closures and expressions over whole arrays, which kernels do not have.
_NEEDLESS_PASSES = (untyped_passes.InlineClosureLikes, typed_passes.NopythonRewrites)


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [step for step in pipeline.passes if step[0] not in _NEEDLESS_PASSES]
        pipeline.finalize()
        return [pipeline]


class _Part(codegen.JITCodeLibrary):  # type: ignore[misc]
    """One function's code, which is only ever linked into a kernel."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Whole(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A kernel's code, which shows only its entry: the names of its parts are not unique."""

    def _optimize_final_module(self) -> None:
        module = self._final_module
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != self.name:
                value.linkage = "internal"
        super()._optimize_final_module()
        for value in (*module.functions, *module.global_variables):
            is_missing = value.is_declaration and not hasattr(ctypes.CDLL(None), value.name)
            if is_missing and not value.name.startswith("llvm."):
                raise TypeError(f"{self.name} needs {value.name}, which only Numba has")


@functools.cache
def _lower(function: Callable[..., Any], kinds: tuple[Any, ...], inlined: bool) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline = inlined
    flags.error_model = "numpy"
    flags.nrt = False  # so a kernel cannot allocate, and passing an array costs no atomic count
    typing, target = cpu_target.typing_context, cpu_target.target_context
    part = _Part(target.codegen(), function.__qualname__)
    return compiler.compile_extra(
        typing, target, function, kinds, None, flags, {}, part, pipeline_class=_Pipeline
    )


def _function_type(typer: Callable[..., Any]) -> Any:
    declared = intrinsic(typer)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(declared)


def helper_type(function: Callable[..., Any], inlined: bool) -> Any:
    """Numba's type for a Python function that compiled code calls."""
    signature = inspect.signature(function)

    def typer(_: Any, /, *kinds: Any, **named: Any) -> Any:
        lowered = _lower(function, signature.bind(*kinds, **named).args, inlined)

        def generate(context: Any, builder: Any, called: Any, values: Any) -> Any:
            context.add_linking_libs([lowered.library])
            return context.call_internal(builder, lowered.fndesc, called, values)

        return lowered.signature, generate

    first = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
    typer.__signature__ = inspect.Signature([first, *signature.parameters.values()])  # type: ignore[attr-defined]
    typer.__name__ = function.__name__
    return _function_type(typer)


def intrinsic_type(name: str, result: str, emit: Callable[..., Any]) -> Any:
    """Numba's type for `emit(context, builder, signature, values)`, of arrays and int64s."""
    returned = {"word": types.int64, "bytes": types.uint8[::1], "": types.void}[result]

    def typer(_: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, packed: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, packed[0]), kinds, widened, strict=True)
            values = [context.cast(builder, value, kind, wide) for value, kind, wide in given]
            value = emit(context, builder, returned(*widened), values)
            return value if result else context.get_dummy_value()

        widened = [kind if isinstance(kind, types.Array) else types.int64 for kind in kinds]
        return returned(types.StarArgTuple.from_types(kinds)), generate

    typer.__name__ = name
    return _function_type(typer)


def compile_kernel(function: Callable[..., Any], kinds: tuple[Any, ...], name: str) -> Code:
    """The code of `function`, for arguments of the `kinds` that `jit` found."""
    rest = iter(kinds)
    arguments = tuple(_type(kind, rest) for kind in rest)
    with global_compiler_lock:
        lowered = _lower(function, arguments, False)
        whole = _Whole(cpu_target.target_context.codegen(), name)
        with lowered.target_context.push_code_library(whole):
            entry = _EntryPoint(lowered, whole.create_ir_module(name), name)
        whole.enable_object_caching()
        whole.add_ir_module(entry.builder.module)
        whole.add_linking_library(lowered.library)
        whole.finalize()
        is_tuple = isinstance(lowered.signature.return_type, types.BaseTuple)
        return Code(entry.takes, entry.gives, is_tuple, whole._get_compiled_object())


def _type(kind: Any, rest: Iterator[Any]) -> Any:
    match kind:
        case (dtype, dimensions, contiguous):
            return types.Array(from_dtype(dtype), dimensions, "C" if contiguous else "A")
        case (tuple_class, length):
            items = [_type(next(rest), rest) for _ in range(length)]
            return types.BaseTuple.from_types(items, tuple_class)
    return _NUMBERS[kind]


class _EntryPoint:
    """Builds the function that reads a kernel's arguments from words, and writes its result."""

    def __init__(self, lowered: Any, module: Any, name: str) -> None:
        entry = ir.Function(module, ir.FunctionType(_I32, [_WORDS, _WORDS]), name)
        self.context, self.builder = (
            lowered.target_context,
            ir.IRBuilder(entry.append_basic_block()),
        )
        self.input, self.output = entry.args
        self.takes = self.gives = ""
        kinds, result = lowered.signature.args, lowered.signature.return_type
        callee = self.context.declare_function(module, lowered.fndesc)
        values = [self._read(kind) for kind in kinds]
        call = self.context.call_conv.call_function
        status, value = call(self.builder, callee, result, kinds, values)
        self._write(result, value)
        self.builder.ret(self.builder.zext(status.is_error, _I32))

    def _word(self, words: Any, position: int) -> Any:
        return self.builder.load(self.builder.gep(words, [_I64(position)]))

    def _read(self, kind: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return self.context.make_tuple(self.builder, kind, [self._read(item) for item in kind])
        word = self._word(self.input, len(self.takes))
        self.takes += "d" if kind is types.float64 else "q"
        if isinstance(kind, types.Array):
            return self._array(kind, self.builder.inttoptr(word, _WORDS))
        if kind is types.float64:
            return self.builder.bitcast(word, ir.DoubleType())
        return self.context.cast(self.builder, word, types.int64, kind)

    def _array(self, kind: Any, fields: Any) -> Any:
        def listed(field: int) -> list[Any]:
            words = self.builder.inttoptr(self._word(fields, field), _WORDS)
            return [self._word(words, axis) for axis in range(kind.ndim)]

        array = self.context.make_array(kind)(self.context, self.builder)
        self.context.populate_array(
            array,
            data=self.builder.inttoptr(self._word(fields, _DATA), array.data.type),
            shape=listed(_SHAPE),
            strides=listed(_STRIDES),
            itemsize=self.context.get_abi_sizeof(self.context.get_data_type(kind.dtype)),
            meminfo=None,
        )
        return array._getvalue()

    def _write(self, kind: Any, value: Any) -> None:
        if isinstance(kind, types.BaseTuple):
            for item in zip(kind, cgutils.unpack_tuple(self.builder, value), strict=True):
                self._write(*item)
        elif kind is not types.none:
            wide, letters = _layout(types.unliteral(kind))
            word = self.builder.bitcast(self.context.cast(self.builder, value, kind, wide), _I64)
            place = self.builder.gep(self.output, [_I64(len(self.gives.replace("7x", "")))])
            self.builder.store(word, place)
            self.gives += letters


def _layout(kind: Any) -> tuple[Any, str]:
    """The type that a number is widened to, and how `struct` reads that word."""
    if kind is types.boolean:
        return types.int64, "?7x"
    if isinstance(kind, types.Float):
        return types.float64, "d"
    return types.int64, "q" if kind.signed else "Q"
