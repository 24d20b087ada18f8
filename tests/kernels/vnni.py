"""The VNNI form of the integer products, on any x86: python -m tests.kernels.vnni NAME"""

import sys

import numba
import torch
from llvmlite import ir

from lapis_snn.ops.integer import cpu_products
from lapis_snn.ops.llvm import shuffle
from tests.kernels.test_integer import assert_weighs


def emulate():
    """Run it with the one instruction written out as Intel's manual defines it."""

    def call(builder, name, result, *arguments):
        if "vpdpbusd" not in name:
            return real_call(builder, name, result, *arguments)
        sums, *factors = arguments
        codes, weights = (
            builder.bitcast(x, ir.VectorType(ir.IntType(8), 4 * result.count)) for x in factors
        )
        for byte in range(4):
            a, b = (shuffle(builder, x, x, range(byte, x.type.count, 4)) for x in (codes, weights))
            sums = builder.add(sums, builder.mul(builder.zext(a, result), builder.sext(b, result)))
        return sums

    real_call, cpu_products.call, cpu_products.VNNI = cpu_products.call, call, True
    codes, weights = torch.randint(256, (13, 1001)), torch.randint(-128, 128, (70, 1001))
    codes[0], weights[0] = 255, -128
    assert_weighs(codes, weights, 255)


def assemble():
    fields = numba.types.Tuple((numba.int32[::1], numba.intp[::1], numba.intp[::1]))
    signature = fields, numba.int32[::1], numba.intp, numba.int32[:, ::1], numba.intp
    cpu_products.multiply.compile(signature)
    print(cpu_products.multiply.inspect_asm(signature))


if __name__ == "__main__":
    torch.manual_seed(0)
    globals()[sys.argv[1]]()
