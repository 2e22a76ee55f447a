"""What a GPU would be asked to do in one training step of the backbone, counted with no GPU.

The step runs on torch's meta device, which has shapes and no values. CUDA's autocast and its
efficient attention are imitated, and each Triton launch is counted in place of being run. An
operator that is no view counts as one kernel, which reads its inputs and writes its outputs once.
These are counts, not timings.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import prod
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import peers
from swin_det.ops import triton_attention, windows

OURS = ("sdpa", "triton")
aten = torch.ops.aten
_LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "resize_")
_WRITE_ONLY = (aten.copy_, aten.fill_, aten.zero_)
_SCATTERS = (aten.index_copy_, aten.index_put_, aten._index_put_impl_, aten.index_fill_)
_SHAPE_ONLY = (aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones, aten.new_full)
# Their results' sizes, or the results themselves, must come back from the device.
_WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)
_IN_16_BITS = ("linear", "matmul", "__matmul__", "conv2d", "scaled_dot_product_attention")
_IN_32_BITS = ("layer_norm", "softmax")
_BIAS_ALIGNMENT = 8  # the efficient kernel's, in values


class Counts(NamedTuple):
    kernels: int
    bytes: int
    waits: int  # of the host for the device, a copy between the two included


def _size(tensor: Tensor) -> int:
    """Return its bytes, without those that broadcasting repeats."""
    sides = (side for side, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return prod(sides) * tensor.element_size() if tensor.numel() else 0


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.waits = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, func.overloadpacket
        if func.namespace == "swin_det":  # count what its Python body launches
            with self:
                return _TRITON_BODIES[kind.__name__](*args, **kwargs)
        result = func(*args, **kwargs)
        inputs = _tensors(
            (args, {k: v for k, v in kwargs.items() if k not in ("out", "grad_input")})
        )
        outputs = _tensors(result)
        devices = {tensor.device.type for tensor in inputs + outputs if tensor.ndim}
        self.waits += len(devices) > 1 or (kind in _WAITS and inputs[0].is_meta)
        is_on_device = any(tensor.is_meta and tensor.numel() for tensor in outputs)
        if not is_on_device or func.is_view or kind.__name__.startswith(_LAUNCH_NOTHING):
            return result
        if kind in (aten.index_select, aten.index):  # only the chosen rows are read
            inputs[0] = outputs[0]
        elif kind in _SCATTERS:  # and only those are written
            index = inputs[1]
            inputs, outputs = inputs[1:], [aten.index_select(outputs[0], 0, index.flatten())]
        elif kind in _WRITE_ONLY + _SHAPE_ONLY:
            inputs = inputs[1:]
        self.launch(kind.__name__, inputs + outputs)
        return result

    def launch(self, name: str, tensors: list[Tensor]) -> None:
        self.kernels[name] += 1
        self.bytes[name] += sum(map(_size, tensors))


_TRITON_BODIES: dict[str, Callable[..., Any]] = {
    "triton_window_attention": triton_attention._attention._init_fn,
    "triton_window_attention_backward": triton_attention._gradients._init_fn,
}


class _CountedKernel:
    """Takes the place of a Triton kernel, which is launched as `kernel[grid](*arguments)`."""

    def __init__(self, counting: Counting) -> None:
        self.counting = counting

    def __getitem__(self, grid: Any) -> Any:
        return lambda *arguments, **_: self.counting.launch("triton", _tensors(arguments))


class _AsOnCuda(TorchFunctionMode):
    """Casts as CUDA's autocast does, for the functions that a Swin calls."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if torch.is_autocast_enabled("cuda") and name in _IN_16_BITS + _IN_32_BITS:
            dtype = torch.float16 if name in _IN_16_BITS else torch.float32
            args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(dtype), (args, kwargs))
        if func is F.scaled_dot_product_attention:
            return _efficient_attention(*args, **kwargs)
        return func(*args, **kwargs)


def _efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float, scale: float
) -> Tensor:
    """torch pads a bias whose lines are not aligned, and expands it over the batch."""
    if any(step % _BIAS_ALIGNMENT for step in bias.stride()[:-1]):
        length = bias.shape[-1]
        bias = F.pad(bias, (0, -length % _BIAS_ALIGNMENT))[..., :length]
    bias = bias.expand(*query.shape[:3], key.shape[2])
    operator = aten._scaled_dot_product_efficient_attention
    return operator(query, key, value, bias, torch.is_grad_enabled(), dropout, scale=scale)[0]


@contextmanager
def _autocast(is_enabled: bool) -> Iterator[None]:
    """`torch.autocast` turns itself off where there is no GPU."""
    before = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", is_enabled)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", before)


def count_step(model: nn.Module, batch: int, size: tuple[int, int], amp: bool) -> Counting:
    """Count a step at `size`, after one at another size has filled any caches that outlast it."""
    model.to("meta").train()
    for height, width in ((size[0] + 64, size[1] + 64), size):
        model.zero_grad()
        images, counting = torch.empty(batch, 3, height, width, device="meta"), Counting()
        kernels = SimpleNamespace(
            forward=_CountedKernel(counting), backward=_CountedKernel(counting)
        )
        with ExitStack() as stack:
            stack.enter_context(patch.dict("sys.modules", {"swin_det.ops.triton_kernels": kernels}))
            stack.enter_context(
                patch.object(triton_attention, "unsupported_reason", lambda *_: None)
            )
            stack.enter_context(counting)
            with _autocast(amp), _AsOnCuda():
                outputs = model(images)
            torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
    return counting


def counts_of(name: str, batch: int, size: tuple[int, int], amp: bool) -> Counts:
    """`name` is a peer's, or that of one of our back ends."""
    windows._built.cache_clear()
    model = peers.ours(peers.TINY, name) if name in OURS else peers.BUILDERS[name](peers.TINY)
    counting = count_step(model, batch, size, amp)
    return Counts(counting.kernels.total(), counting.bytes.total(), counting.waits)


def print_table(batch: int, size: tuple[int, int], peer: str) -> None:
    print(f"Swin-T's training step at a new size, with batch {batch} at {tuple(size)}.")
    print("These are counts, not timings.\n")
    print("| precision | backbone | kernels | GB read and written | of the peer's | waits |")
    print("|---|---|---|---|---|---|")
    for precision, amp in (("fp32", False), ("fp16 autocast", True)):
        rows = {name: counts_of(name, batch, size, amp) for name in (peer, *OURS)}
        for name, (kernels, moved, waits) in rows.items():
            traffic = f"{moved / 1e9:.1f} | {moved / rows[peer].bytes:.2f}"
            print(f"| {precision} | {name} | {kernels:,} | {traffic} | {waits} |")
