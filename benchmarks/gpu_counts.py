"""What a GPU would be asked to do in a training step, counted with no GPU.

The step runs on torch's meta device, which has shapes and no values, so reading one raises. CUDA's
autocast and its efficient attention are imitated, and each Triton launch is counted in place of
being run. An operator that is no view counts as one kernel, which reads its inputs and writes its
outputs once, and an operator on a list as one for every 36 tensors. These are counts, not timings.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import ceil, prod
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import peers
from swin_det.ops import kernels, windows

OURS = ("sdpa", "triton")
WHOLE_STEPS = ("mask-rcnn", "cascade", "lite")
aten = torch.ops.aten
_LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "resize_")
_WRITE_ONLY = (aten.copy_, aten.fill_, aten.zero_)
_SCATTERS = (aten.index_copy_, aten.index_put_, aten._index_put_impl_, aten.index_fill_)
_SHAPE_ONLY = (aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones, aten.new_full)
# Their results' sizes, or the results themselves, must come back from the device.
_WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)
_IN_16_BITS = (
    *("linear", "matmul", "__matmul__", "conv2d", "conv_transpose2d"),
    "scaled_dot_product_attention",
)
_IN_32_BITS = ("layer_norm", "group_norm", "softmax", "interpolate")
_TENSORS_IN_A_LAUNCH = 36  # the fewest that torch's kernels for lists take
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
        result = func(*args, **kwargs)
        inputs = _tensors(
            (args, {k: v for k, v in kwargs.items() if k not in ("out", "grad_input")})
        )
        outputs = _tensors(result)
        devices = {tensor.device.type for tensor in inputs + outputs if tensor.ndim}
        is_upload = len(devices) > 1 and outputs[0].is_meta and kwargs.get("non_blocking")
        self.waits += (len(devices) > 1 and not is_upload) or (kind in _WAITS and inputs[0].is_meta)
        if kind.__name__.startswith(("_foreach", "_fused")):
            self.launch(kind.__name__, inputs + outputs, ceil(len(args[0]) / _TENSORS_IN_A_LAUNCH))
            return result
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

    def launch(self, name: str, tensors: list[Tensor], count: int = 1) -> None:
        self.kernels[name] += count
        self.bytes[name] += sum(map(_size, tensors))


class _AsOnCuda(TorchFunctionMode):
    """Casts as CUDA's autocast does, for the functions that these models call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if torch.is_autocast_enabled("cuda") and name in _IN_16_BITS + _IN_32_BITS:
            dtype = torch.get_autocast_dtype("cuda") if name in _IN_16_BITS else torch.float32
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
def _autocast(
    device: str, dtype: torch.dtype | None = None, enabled: bool = True
) -> Iterator[None]:
    """Stands in for `torch.autocast`, which turns itself off where there is no GPU."""
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype or before[1])
    try:
        with _AsOnCuda():
            yield
    finally:
        torch.set_autocast_enabled("cuda", before[0])
        torch.set_autocast_dtype("cuda", before[1])


@contextmanager
def as_on_a_gpu() -> Iterator[Counting]:
    """Count what runs on the meta device, which takes the paths that CUDA would."""
    counting = Counting()

    def counted(kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *arguments, **_: counting.launch("triton", _tensors(arguments))

    stand_ins = {
        "triton.runtime.jit.KernelInterface.__getitem__": counted,
        "torch.autocast": _autocast,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_: None,
        "torch.utils._foreach_utils._get_foreach_kernels_supported_devices": lambda: ["meta"],
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(patch.object(kernels, "unavailable_reason", lambda device: None))
        yield stack.enter_context(counting)


def count_step(model: nn.Module, batch: int, size: tuple[int, int], amp: bool) -> Counting:
    """Count a backbone's two passes at `size`, after a step at another has filled any caches."""
    model.to("meta").train()
    for height, width in ((size[0] + 64, size[1] + 64), size):
        model.zero_grad()
        images = torch.empty(batch, 3, height, width, device="meta")
        with as_on_a_gpu() as counting:
            with _autocast("cuda", enabled=amp):
                outputs = model(images)
            torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
    return counting


def count_whole_step(name: str, batch: int, size: tuple[int, int]) -> Counting:
    """Count a shipped detector's batched step in bf16, from the upload to the guard's verdict.

    A step at another size comes first, as in `count_step`.
    """
    from benchmarks import detector

    cfg = detector.config_for(detector.CONFIGS[name], amp=True)
    model = detector.build_ours(cfg, "auto").to("meta").train()
    run = detector.training_step(model, cfg, "batched")
    for number, each in enumerate([(size[0] + 64, size[1] + 64), size], 1):
        data = detector.packed(model, detector.random_batch(batch, each))
        with as_on_a_gpu() as counting:
            run(number, data)
    return counting


def whole_steps(batch: int, size: tuple[int, int]) -> list[dict[str, Any]]:
    counted = {name: count_whole_step(name, batch, size) for name in WHOLE_STEPS}
    return [
        dict(case=f"{name}-train", kernels=counting.kernels.total(), waits=counting.waits)
        for name, counting in counted.items()
    ]


def counts_of(name: str, batch: int, size: tuple[int, int], amp: bool) -> Counts:
    """`name` is a peer's, or that of one of our back ends."""
    windows._built.cache_clear()
    model = peers.ours(peers.TINY, name) if name in OURS else peers.BUILDERS[name](peers.TINY)
    counting = count_step(model, batch, size, amp)
    return Counts(counting.kernels.total(), counting.bytes.total(), counting.waits)


def print_json(batch: int, size: tuple[int, int]) -> None:
    print(json.dumps(whole_steps(batch, size), indent=2))


def print_tables(batch: int, size: tuple[int, int], peer: str) -> None:
    print(f"Swin-T's training step at a new size, with batch {batch} at {tuple(size)}.")
    print("These are counts, not timings.\n")
    print("| precision | backbone | kernels | GB read and written | of the peer's | waits |")
    print("|---|---|---|---|---|---|")
    for precision, amp in (("fp32", False), ("fp16 autocast", True)):
        rows = {name: counts_of(name, batch, size, amp) for name in (peer, *OURS)}
        for name, (launches, moved, waits) in rows.items():
            traffic = f"{moved / 1e9:.1f} | {moved / rows[peer].bytes:.2f}"
            print(f"| {precision} | {name} | {launches:,} | {traffic} | {waits} |")
    if peer == "mmdet":
        print("\n| whole step | kernels | waits |\n|---|---|---|")
        for row in whole_steps(batch, size):
            print(f"| {row['case']} | {row['kernels']:,} | {row['waits']} |")
