"""A vector of up to 64 floats for Numba kernels, which LLVM keeps in whatever SIMD registers the processor has.

Numba's loop vectoriser cannot hold a row's running sum in registers across a gather; this type can.
Arrays of uint16 are read and written as bfloat16. Offsets count elements from the start of a C-contiguous array.
Numba's cache does not notice edits to this file: delete the `.nbi` files after changing it.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from pathgcn.nn.backends.protocol import MASK_HASH_ROUNDS, MASK_STRIDE

LANES = 64
GROUP_LANES = 8  # A narrower vector is requested by a tuple with an element for each such group.
_I32 = ir.IntType(32)
_LLVM_SUFFIXES = {"float": "f32", "double": "f64", "i16": "i16"}


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int = LANES) -> None:
        self.dtype = types.float64 if dtype == types.float64 else types.float32
        self.lanes = lanes
        super().__init__(f"Vector({self.dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: Vector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lanes))


def _splat_constant(value: int, lanes: int = LANES) -> ir.Constant:
    return ir.Constant(ir.VectorType(_I32, lanes), [value] * lanes)


def _splat(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, lanes), None), scalar, _I32(0))
    return builder.shuffle_vector(single, single, _splat_constant(0, lanes))


def _call_intrinsic(builder: Any, name: str, result: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


def _format_suffix(vector_type: Any) -> str:
    return f"v{vector_type.count}{_LLVM_SUFFIXES[str(vector_type.element)]}"


def _mask_first_lanes(builder: Any, width: Any, lanes: int) -> Any:
    indices = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", indices, _splat(builder, builder.trunc(width, _I32), lanes))


def _has_fast_masks(context: Any) -> bool:
    """Without AVX-512, masks take vector registers, and a masked store takes dozens of cycles."""
    return "+avx512f" in context.codegen().magic_tuple()[2]


def _get_vector_type(array: Any, groups: Any) -> Vector:
    return Vector(array.dtype, GROUP_LANES * len(groups) if isinstance(groups, types.UniTuple) else LANES)


def _with_signature(result: Any, *args: Any) -> Callable[[Any], Any]:
    return lambda generate: (result(*args), generate)


@intrinsic
def zeros(_: Any, like: Any, groups: Any = None) -> Any:
    """Zeros at the precision that the array `like` is computed in."""
    vector_type = _get_vector_type(like, groups)
    signature = vector_type(like, groups or types.none)
    return signature, lambda context, *_: ir.Constant(context.get_value_type(vector_type), None)


@intrinsic
def count_line_elements(_: Any, array: Any) -> Any:
    """The array's elements in a cache line, as a constant."""
    return types.int64(array), lambda context, *_: context.get_constant(types.int64, 512 // array.dtype.bitwidth)


@intrinsic
def load(_: Any, array: Any, offset: Any, width: Any, groups: Any = None) -> Any:
    """The elements from `offset` in the lanes before `width`, and zeros in the others."""
    vector_type = _get_vector_type(array, groups)

    @_with_signature(vector_type, array, types.int64, types.int64, groups or types.none)
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        lanes, width = vector_type.lanes, args[2]
        stored_type = ir.VectorType(context.get_data_type(array.dtype), lanes)
        element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        address, slot = builder.bitcast(element, stored_type.as_pointer()), cgutils.alloca_once(builder, stored_type)
        with builder.if_else(builder.icmp_signed(">=", width, width.type(lanes)), likely=True) as (full, tail):
            with full:
                builder.store(builder.load(address, align=1), slot)
            with tail:
                name = f"llvm.masked.load.{_format_suffix(stored_type)}.p0"
                mask, padding = _mask_first_lanes(builder, width, lanes), ir.Constant(stored_type, None)
                builder.store(_call_intrinsic(builder, name, stored_type, address, _I32(1), mask, padding), slot)
        value = builder.load(slot)
        if array.dtype == types.uint16:
            bits = builder.shl(builder.zext(value, ir.VectorType(_I32, lanes)), _splat_constant(16, lanes))
            value = builder.bitcast(bits, context.get_value_type(vector_type))
        return value

    return generate


@intrinsic
def has_fast_masks(_: Any) -> Any:
    """A constant of the processor that the kernel is compiled for."""
    return types.boolean(), lambda context, *_: context.get_constant(types.boolean, _has_fast_masks(context))


def _store_in_pieces(builder: Any, value: Any, address: Any, width: Any) -> None:
    """Store the first `width` lanes as a piece for each power of two in `width`."""
    element_pointer = value.type.element.as_pointer()
    source = builder.bitcast(cgutils.alloca_once_value(builder, value), element_pointer)
    target = builder.bitcast(address, element_pointer)
    for size in (1 << bit for bit in range((value.type.count - 1).bit_length())):
        with builder.if_then(cgutils.is_not_null(builder, builder.and_(width, width.type(size)))):
            start, piece_pointer = (
                builder.and_(width, width.type(-2 * size)),
                ir.VectorType(value.type.element, size).as_pointer(),
            )
            piece = builder.load(builder.bitcast(builder.gep(source, [start]), piece_pointer), align=1)
            builder.store(piece, builder.bitcast(builder.gep(target, [start]), piece_pointer), align=1)


@intrinsic
def store(_: Any, array: Any, offset: Any, width: Any, vector: Any) -> Any:
    """Write the vector's lanes before `width` at `offset`."""

    @_with_signature(types.none, array, types.int64, types.int64, vector)
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        lanes, width, value = vector.lanes, args[2], args[3]
        if array.dtype == types.uint16:  # Round to nearest, ties to even.
            bits, shift = builder.bitcast(value, ir.VectorType(_I32, lanes)), _splat_constant(16, lanes)
            is_odd = builder.and_(builder.lshr(bits, shift), _splat_constant(1, lanes))
            rounded = builder.add(bits, builder.add(is_odd, _splat_constant(0x7FFF, lanes)))
            value = builder.trunc(builder.lshr(rounded, shift), ir.VectorType(ir.IntType(16), lanes))
        element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        address = builder.bitcast(element, value.type.as_pointer())
        with builder.if_else(builder.icmp_signed(">=", width, width.type(lanes)), likely=True) as (full, tail):
            with full:
                builder.store(value, address, align=1)
            with tail:
                if _has_fast_masks(context):
                    name, mask = (
                        f"llvm.masked.store.{_format_suffix(value.type)}.p0",
                        _mask_first_lanes(builder, width, lanes),
                    )
                    _call_intrinsic(builder, name, ir.VoidType(), value, address, _I32(1), mask)
                else:
                    _store_in_pieces(builder, value, address, width)
        return context.get_dummy_value()

    return generate


@intrinsic
def fma(_: Any, factor: Any, vector: Any, addend: Any) -> Any:
    """`factor * vector + addend`, where `factor` is a vector or a scalar."""
    signature = vector(factor if isinstance(factor, Vector) else vector.dtype, vector, addend)

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        factors = args[0] if isinstance(factor, Vector) else _splat(builder, args[0], vector.lanes)
        name = f"llvm.fmuladd.{_format_suffix(factors.type)}"
        return _call_intrinsic(builder, name, factors.type, factors, args[1], args[2])

    return signature, generate


@intrinsic
def where_positive(_: Any, test: Any, vector: Any) -> Any:
    """`vector` where `test` is positive or NaN, and zero elsewhere."""

    @_with_signature(vector, test, vector)
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        zero = ir.Constant(args[0].type, None)
        return builder.select(builder.fcmp_unordered(">", args[0], zero), args[1], zero)

    return generate


@intrinsic
def pack_positive_bits(_: Any, vector: Any) -> Any:
    """A word with one bit for each lane, set where it is positive or NaN."""

    @_with_signature(types.int64, vector)
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.bitcast(builder.fcmp_unordered(">", args[0], ir.Constant(args[0].type, None)), ir.IntType(LANES))

    return generate


@intrinsic
def where_bits(_: Any, bits: Any, vector: Any) -> Any:
    """`vector` where `bits` are set, and zero elsewhere."""

    @_with_signature(vector, types.int64, vector)
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        keep = builder.bitcast(args[0], ir.VectorType(ir.IntType(1), LANES))
        return builder.select(keep, args[1], ir.Constant(args[1].type, None))

    return generate


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """The sum of the lanes, by halving."""

    @_with_signature(vector.dtype, vector)
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        value = args[0]
        while half := value.type.count // 2:
            lanes = (ir.Constant(ir.VectorType(_I32, half), list(range(low, low + half))) for low in (0, half))
            value = builder.fadd(*(builder.shuffle_vector(value, value, selection) for selection in lanes))
        return builder.extract_element(value, _I32(0))

    return generate


@intrinsic
def drop_lanes(_: Any, vector: Any, key: Any, threshold: Any) -> Any:
    """Zero each lane with probability `threshold / 2**32`, by a hash of `key + lane * MASK_STRIDE`."""

    @_with_signature(vector, vector, types.uint32, types.uint32)
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        lanes = ir.Constant(ir.VectorType(_I32, LANES), [lane * MASK_STRIDE % 2**32 for lane in range(LANES)])
        bits = builder.add(_splat(builder, args[1]), lanes)
        for shift, factor in MASK_HASH_ROUNDS:
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, _splat_constant(shift))), _splat_constant(factor))
        keep = builder.icmp_unsigned(">=", bits, _splat(builder, args[2]))
        return builder.select(keep, args[0], ir.Constant(args[0].type, None))

    return generate
