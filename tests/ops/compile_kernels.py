"""Compile the Triton kernels for two GPUs, with none at hand. The interpreter must be off."""

import sys
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from swin_det.ops import triton_kernels
from swin_det.ops.triton_attention import constants, launch_options

SHARED_MEMORY = 99 * 1024  # the least that a GPU from sm_80 on gives a program
DTYPES = dict(fp32=torch.float32, fp16=torch.float16, bf16=torch.bfloat16)
NARROW_TENSORS = ("qkv", "qkv_bias", "output", "grad_output", "grad_qkv")
WIDE_TENSORS = ("tables", "log_sums", "grad_padding", "grad_bias")


def compile_kernel(kernel, capability, dtype, fixed):
    types = dict.fromkeys(NARROW_TENSORS, f"*{dtype}") | dict.fromkeys(WIDE_TENSORS, "*fp32")
    types |= dict.fromkeys(fixed, "constexpr") | {"scale": "fp32"}
    signature = {name: types.get(name, "i32") for name in kernel.arg_names}
    # A launch finds out that torch's pointers are aligned; here we have to say so.
    aligned = {
        (position,): [["tt.divisibility", 16]]
        for position, kind in enumerate(signature.values())
        if kind.startswith("*")
    }
    source = ASTSource(kernel, signature, fixed, aligned)
    return triton.compile(source, GPUTarget("cuda", capability, 32), launch_options(DTYPES[dtype]))


if __name__ == "__main__":
    kernels = (triton_kernels.forward, triton_kernels.backward)
    variants = [argument.split(",") for argument in sys.argv[1:]]  # each a dtype and a window
    for kernel, capability, (dtype, side) in product(kernels, (80, 90), variants):
        compiled = compile_kernel(kernel, capability, dtype, constants((int(side),) * 2, 3, 32))
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY
