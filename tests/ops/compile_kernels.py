"""Compile the Triton kernels for two GPUs, with none at hand. The interpreter must be off.

The real launchers run on the meta device, so each kernel is specialised as a launch would have it.
"""

import sys
from importlib import import_module
from itertools import product
from pkgutil import iter_modules
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from swin_det.models.spec import SwinSpec
from swin_det.models.trunk import SwinTrunk
from swin_det.ops import boxes, deformable, kernels, pooling
from swin_det.ops.kernels import probe

SHARED_MEMORY = 99 * 1024  # the least that a GPU from sm_80 on gives a program
BLOCKS = dict(  # the dtype, the window, the version and the width
    few=[(torch.bfloat16, 7, 1, 96)],
    all=[
        *product((torch.float32, torch.float16), [7], [1], [96]),
        (torch.bfloat16, 12, 1, 1536),
        (torch.bfloat16, 8, 2, 96),
    ],
)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_blocks(size, dtype, window, version, width):
    spec = SwinSpec(
        *(width, (2,), (width // 32,), (4,), (0,)),
        window_size=(window, window),
        version=version,
        pretrained_window_sizes=((window, window),),
    )
    with torch.device("meta"):
        model = SwinTrunk(spec)
    torch.set_autocast_enabled("cuda", dtype != torch.float32)
    torch.set_autocast_dtype("cuda", dtype)
    model(empty(1, 3, size, size))[0].sum().backward()


def launch_heads(size, dtype):
    whole, flags = torch.int64, empty(2, size, dtype=torch.bool)
    for min_claim in (None, 0.3):
        boxes.match(empty(2, size, 4), flags, empty(2, 128, 4), empty(2, dtype=whole), min_claim)
    boxes.nms(empty(2, size, 4), flags, 0.7)
    pixels, corners = empty(size, 256, dtype=dtype).requires_grad_(), empty(size, 4)
    for ratio in (0, 2):
        regions = pooling.differentiable_pool(
            pixels, corners, empty(size, 3, dtype=whole), 7, ratio
        )
        regions.sum().backward()
    masks, crops = empty(size, dtype=torch.uint8), empty(size, 5, dtype=whole)
    pooling.pool_masks(masks, crops, corners, empty(size, 2), 28)
    value, weights = (empty(2, size, 8, *last, dtype=dtype) for last in ([32], [4, 4]))
    sizes, locations = empty(4, 2, dtype=whole), empty(*weights.shape, 2)
    deformable.deformable_attention(
        value.requires_grad_(), sizes, locations, weights
    ).sum().backward()


def compile_for(capability, cases):
    """Return the compiled kernels. A second image size must add none."""
    target, compiled = GPUTarget("cuda", capability, 32), {}
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps a cache for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            result = kernel.run(*arguments, grid=grid, warmup=True, **options)
            compiled[id(result)] = result

        return launch

    triton.JITFunction.__getitem__ = compile_only
    counts = []
    for size in (64, 1):
        probe.launch(torch.device("meta"))
        for dtype, *others in BLOCKS[cases]:
            launch_blocks(size, dtype, *others)
            launch_heads(size, dtype)
        counts.append(len(compiled))
    assert counts[0] == counts[1], counts
    return list(compiled.values())


def names_of_kernels():
    """Those that a launcher starts, which are the ones that no other kernel calls."""
    names = set()
    for module in iter_modules(kernels.__path__):
        members = vars(import_module(f"{kernels.__name__}.{module.name}")).items()
        sources = {name: f.src for name, f in members if isinstance(f, triton.JITFunction)}
        names |= {n for n in sources if sum(f"{n}(" in text for text in sources.values()) == 1}
    return names


if __name__ == "__main__":
    kernels.unavailable_reason = lambda device: None
    for capability in (80, 90):
        results = compile_for(capability, sys.argv[1])
        assert {result.name for result in results} == names_of_kernels()
        for result in results:
            assert result.asm["cubin"] and result.metadata.shared <= SHARED_MEMORY, result.name
