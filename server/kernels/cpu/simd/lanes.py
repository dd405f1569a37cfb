"""A SIMD value type for Numba: WIDTH numbers on which Python's operators act at once.

LLVM's auto-vectoriser gives up on `exp`, needs fast-math flags for reductions, and runs the end of a loop
through different code than its body. Explicit vectors have none of these faults, so an element's result
never depends on where in a batch it lies. LLVM splits a vector over the registers that the CPU has.

A scalar that meets a vector takes the vector's type, so Python literals do not widen float32 arithmetic.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

WIDTH = 16

# What compiled code passes around. Python itself never holds one.
type Lanes = Any
type Pointer = Any

# Decorators for functions that only compiled code calls.
_HELPER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined = njit(forceinline=True, **_HELPER)
compiled = njit(**_HELPER)

_INT32, _HALVES = ir.IntType(32), ir.VectorType(ir.HalfType(), WIDTH)


class LanesType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes[{dtype}]")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, WIDTH))


def _primitive(typer: Callable[..., Any]) -> Callable[[Any], Any]:
    """Make a compiled-only function from its result's type and from `emit(code, *arguments)`."""

    def declare(emit: Callable[..., Any]) -> Any:
        type_callable(emit)(lambda context: typer)
        lower_builtin(emit, types.VarArg(types.Any))(
            lambda context, builder, signature, values: emit(_Code(context, builder, signature), *values)
        )
        return emit

    return declare


class _Code:
    """The place in the LLVM function where an intrinsic is being written."""

    def __init__(self, context: Any, builder: Any, signature: Any) -> None:
        self.context, self.builder = context, builder
        self.types, self.result = signature.args, signature.return_type

    @property
    def result_type(self) -> Any:
        return self.context.get_value_type(self.result)

    def spread(self, value: Any, kind: Any, wanted: LanesType) -> Any:
        """A vector as it is, or a scalar in every lane."""
        if isinstance(kind, LanesType):
            return value
        blank = self.context.get_value_type(wanted)(ir.Undefined)
        scalar = self.context.cast(self.builder, value, kind, wanted.dtype)
        return self.shuffle(self.builder.insert_element(blank, scalar, _INT32(0)), [0] * WIDTH)

    def operands(self, values: Sequence[Any], skip: int = 0) -> list[Any]:
        kinds = self.types[skip:]
        return [self.spread(value, kind, _common(*kinds)) for value, kind in zip(values, kinds, strict=True)]

    def shuffle(self, vector: Any, order: list[int]) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, WIDTH)(order))

    def call(self, name: str, result: Any, values: Sequence[Any]) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), values)

    def gather(self, addresses: Sequence[Any]) -> Any:
        vector = self.result_type(ir.Undefined)
        for lane, address in enumerate(addresses):
            vector = self.builder.insert_element(vector, self.builder.load(address, align=1), _INT32(lane))
        return vector

    def scatter(self, addresses: Sequence[Any], vector: Any) -> Any:
        """Where addresses repeat, the lowest lane wins."""
        for lane in reversed(range(WIDTH)):
            self.builder.store(self.builder.extract_element(vector, _INT32(lane)), addresses[lane], align=1)
        return self.context.get_dummy_value()

    def indexed(self, pointer: Any, offsets: Any) -> list[Any]:
        return [self.builder.gep(pointer, [self.builder.extract_element(offsets, _INT32(n))]) for n in range(WIDTH)]

    def strided(self, pointer: Any, start: Any, stride: Any, count: Any) -> list[Any]:
        """Lanes from `count` on repeat the first address, so they never leave the array."""
        builder, base, addresses = self.builder, self.builder.gep(pointer, [start]), []
        for lane in map(count.type, range(WIDTH)):
            offset = builder.select(builder.icmp_signed("<", lane, count), builder.mul(lane, stride), count.type(0))
            addresses.append(builder.gep(base, [offset]))
        return addresses


def _common(*kinds: Any) -> Any:
    """The one vector type among operands, or None where there is none or they disagree."""
    vectors = {kind for kind in kinds if isinstance(kind, LanesType)}
    return vectors.pop() if len(vectors) == 1 else None


def _define_operator(function: Any, for_floats: str | None, for_integers: str | None) -> None:
    """Map a Python operator to IRBuilder methods, or to a comparison's predicate."""
    compares = function in (operator.eq, operator.ne, operator.lt, operator.le, operator.gt)

    def typer(left: Any, right: Any) -> Any:
        kind = _common(left, right)
        return LanesType(types.boolean) if kind and compares else kind

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = _Code(context, builder, signature).operands(values)
        floating = isinstance(_common(*signature.args).dtype, types.Float)
        if not compares:
            return getattr(builder, str(for_floats if floating else for_integers))(left, right)
        if not floating:
            return builder.icmp_signed(for_integers, left, right)
        return (builder.fcmp_unordered if for_floats == "!=" else builder.fcmp_ordered)(for_floats, left, right)

    type_callable(function)(lambda context: typer)
    for operands in (LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType):
        lower_builtin(function, *operands)(lower)


for _entry in [
    (operator.add, "fadd", "add"),
    (operator.iadd, "fadd", "add"),
    (operator.sub, "fsub", "sub"),
    (operator.mul, "fmul", "mul"),
    (operator.truediv, "fdiv", None),
    (operator.and_, None, "and_"),
    (operator.or_, None, "or_"),
    (operator.lshift, None, "shl"),
    (operator.rshift, None, "lshr"),
    (operator.eq, "==", "=="),
    (operator.ne, "!=", "!="),
    (operator.lt, "<", "<"),
    (operator.le, "<=", "<="),
    (operator.gt, ">", ">"),
]:
    _define_operator(*_entry)


def _like(example: Any) -> LanesType:
    """The vector type that goes with a NumPy scalar class, a pointer or another vector."""
    return LanesType(example.instance_type if isinstance(example, types.NumberClass) else example.dtype)


# Arithmetic


@_primitive(lambda value, like: _like(like))
def cast(code: _Code, value: Lanes, like: Any) -> Lanes:
    """Convert a scalar or a vector to a vector with the elements of `like`."""
    source, target = code.types[0], code.result.dtype
    if not isinstance(source, LanesType) or source.dtype == target:
        return code.spread(value, source, code.result)
    widens = target.bitwidth > source.dtype.bitwidth
    if isinstance(source.dtype, types.Float):
        method = "fpext" if widens else "fptrunc"
    else:
        method = "sitofp" if isinstance(target, types.Float) else "zext" if widens else "trunc"
    return getattr(code.builder, method)(value, code.result_type)


@_primitive(lambda value: LanesType(getattr(types, f"int{value.dtype.bitwidth}")))
def to_bits(code: _Code, value: Lanes) -> Lanes:
    return code.builder.bitcast(value, code.result_type)


@_primitive(lambda bits: LanesType(getattr(types, f"float{bits.dtype.bitwidth}")))
def from_bits(code: _Code, bits: Lanes) -> Lanes:
    return code.builder.bitcast(bits, code.result_type)


@_primitive(lambda value: types.boolean)
def is_double(code: _Code, value: Lanes) -> Any:
    """A compile-time constant, so branches on it vanish."""
    return code.result_type(code.types[0].dtype == types.float64)


@_primitive(lambda: types.boolean)
def converts_halves(code: _Code) -> Any:
    """Whether the CPU has the two conversions below, a compile-time constant. Without them LLVM could not link."""
    triple, model, features = code.context.codegen().magic_tuple()
    has_them = triple.startswith(("aarch64", "arm64")) or "+f16c" in features or model in ("x86-64-v3", "x86-64-v4")
    return code.result_type(has_them)


@_primitive(lambda bits: LanesType(types.float32))
def widen_halves(code: _Code, bits: Lanes) -> Lanes:
    return code.builder.fpext(code.builder.bitcast(bits, _HALVES), code.result_type)


@_primitive(lambda value: LanesType(types.int16))
def narrow_to_halves(code: _Code, value: Lanes) -> Lanes:
    return code.builder.bitcast(code.builder.fptrunc(value, _HALVES), code.result_type)


@_primitive(lambda mask, yes, no: _common(yes, no))
def where(code: _Code, mask: Lanes, yes: Lanes, no: Lanes) -> Lanes:
    return code.builder.select(mask, *code.operands([yes, no], skip=1))


@_primitive(lambda a, b, c: _common(a, b, c))
def fma(code: _Code, a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """a·b + c, rounded once on CPUs that can."""
    name = f"llvm.fmuladd.v{WIDTH}f{code.result.dtype.bitwidth}"
    return code.call(name, code.result_type, code.operands([a, b, c]))


@_primitive(lambda value: value)
def sqrt(code: _Code, value: Lanes) -> Lanes:
    return code.call(f"llvm.sqrt.v{WIDTH}f{code.result.dtype.bitwidth}", code.result_type, [value])


@inlined
def maximum(candidate: Lanes, best: Lanes) -> Lanes:
    """One instruction, which keeps `best` where either is NaN."""
    return where(candidate > best, candidate, best)


@inlined
def minimum(candidate: Lanes, best: Lanes) -> Lanes:
    return where(candidate < best, candidate, best)


# Across lanes


@_primitive(lambda: LanesType(types.int64))
def lane_numbers(code: _Code) -> Lanes:
    return code.result_type(list(range(WIDTH)))


@_primitive(lambda value: value.dtype)
def first(code: _Code, value: Lanes) -> Any:
    return code.builder.extract_element(value, _INT32(0))


@_primitive(lambda mask: types.boolean)
def every(code: _Code, mask: Lanes) -> Any:
    return code.call(f"llvm.vector.reduce.and.v{WIDTH}i1", code.result_type, [mask])


@_primitive(lambda mask: types.boolean)
def some(code: _Code, mask: Lanes) -> Any:
    return code.call(f"llvm.vector.reduce.or.v{WIDTH}i1", code.result_type, [mask])


@_primitive(lambda mask: types.int64)
def mask_bits(code: _Code, mask: Lanes) -> Any:
    """Bit n tells whether lane n is true."""
    return code.builder.zext(code.builder.bitcast(mask, ir.IntType(WIDTH)), code.result_type)


@intrinsic(prefer_literal=True)
def swap(typing: Any, value: Lanes, distance: Any) -> Any:
    """Exchange lanes that are a constant power of two apart: one step of a butterfly reduction."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        order = [lane ^ distance.literal_value for lane in range(WIDTH)]
        return _Code(context, builder, signature).shuffle(values[0], order)

    return value(value, distance), lower


# Memory. Offsets count elements, and no address needs to be aligned.


def _stores(pointer: Any, value: Any) -> Any:
    return types.none if value == _like(pointer) else None


@_primitive(lambda pointer: types.boolean)
def is_null(code: _Code, pointer: Pointer) -> Any:
    return cgutils.is_null(code.builder, pointer)


@_primitive(lambda one, other: types.boolean)
def is_same(code: _Code, one: Pointer, other: Pointer) -> Any:
    return code.builder.icmp_unsigned("==", one, other)


@_primitive(lambda address, like: types.CPointer(_like(like).dtype))
def pointer_to(code: _Code, address: Any, like: Any) -> Pointer:
    return code.builder.inttoptr(address, code.result_type)


@_primitive(lambda pointer, offset: _like(pointer))
def load(code: _Code, pointer: Pointer, offset: Any) -> Lanes:
    start = code.builder.bitcast(code.builder.gep(pointer, [offset]), code.result_type.as_pointer())
    return code.builder.load(start, align=1)


@_primitive(lambda pointer, offset, value: _stores(pointer, value))
def store(code: _Code, pointer: Pointer, offset: Any, value: Lanes) -> Any:
    start = code.builder.bitcast(code.builder.gep(pointer, [offset]), value.type.as_pointer())
    code.builder.store(value, start, align=1)
    return code.context.get_dummy_value()


@_primitive(lambda pointer, start, stride, count: _like(pointer))
def load_strided(code: _Code, pointer: Pointer, start: Any, stride: Any, count: Any) -> Lanes:
    """`count` elements that lie `stride` apart. Spare lanes repeat the first."""
    return code.gather(code.strided(pointer, start, stride, count))


@_primitive(lambda pointer, start, stride, count, value: _stores(pointer, value))
def store_strided(code: _Code, pointer: Pointer, start: Any, stride: Any, count: Any, value: Lanes) -> Any:
    return code.scatter(code.strided(pointer, start, stride, count), value)


@_primitive(lambda pointer, offsets: _like(pointer))
def gather(code: _Code, pointer: Pointer, offsets: Lanes) -> Lanes:
    return code.gather(code.indexed(pointer, offsets))


@_primitive(lambda pointer, offsets, value: _stores(pointer, value))
def scatter(code: _Code, pointer: Pointer, offsets: Lanes, value: Lanes) -> Any:
    return code.scatter(code.indexed(pointer, offsets), value)


@_primitive(lambda address: types.none)
def prefetch(code: _Code, address: Any) -> Any:
    """Start to bring a cache line into L2. Any address will do, mapped or not."""
    pointer = code.builder.inttoptr(address, cgutils.voidptr_t)
    code.call("llvm.prefetch.p0", ir.VoidType(), [pointer, _INT32(0), _INT32(2), _INT32(1)])
    return code.context.get_dummy_value()


@inlined
def load_before(pointer: Pointer, offset: int, end: int) -> Lanes:
    """As `load`, but lanes from `end` on repeat the first."""
    return load(pointer, offset) if offset + WIDTH <= end else load_strided(pointer, offset, 1, end - offset)


@inlined
def store_before(pointer: Pointer, offset: int, end: int, value: Lanes) -> None:
    if offset + WIDTH <= end:
        store(pointer, offset, value)
    else:
        store_strided(pointer, offset, 1, end - offset, value)
