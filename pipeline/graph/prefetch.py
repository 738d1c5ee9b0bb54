"""A cache prefetch instruction for Numba kernels."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading the cache line of a C-contiguous array's element number `offset`. Any offset is safe."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        element = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(element, cgutils.voidptr_t), int32(0), int32(2), int32(1)])
        return context.get_dummy_value()

    return types.none(array, types.int64), generate_code
