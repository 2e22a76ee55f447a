"""torch's meta device, made to stand in for a GPU, with a count of what it is asked to do.

The device has shapes and no values. So that code may still read from it, each small tensor has a
shadow on the host that holds its values, and a large one reads as zeros. CUDA's autocast and its
efficient attention are imitated, and each Triton launch is counted in place of being run.

An operator that is no view counts as one kernel, which reads its inputs and writes its outputs
once, and an operator on a list as one for every 36 tensors.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from math import ceil, prod
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from swin_det.ops import kernels

aten = torch.ops.aten
_LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "resize_", "_shape_as")
_WRITE_ONLY = (aten.copy_, aten.fill_, aten.zero_)
_SCATTERS = (aten.index_copy_, aten.index_put_, aten._index_put_impl_, aten.index_fill_)
_SHAPE_ONLY = (aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones, aten.new_full)
_COPIES = (aten._to_copy, aten.copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# Their results' sizes, or the results themselves, must come back from the device.
_READS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)
_IN_16_BITS = (
    *("linear", "matmul", "__matmul__", "bmm", "baddbmm", "einsum", "conv2d", "conv_transpose2d"),
    "scaled_dot_product_attention",
)
_IN_32_BITS = ("layer_norm", "group_norm", "softmax", "interpolate", "grid_sample", "cdist")
_TENSORS_IN_A_LAUNCH = 36  # the fewest that torch's kernels for lists take
_BIAS_ALIGNMENT = 8  # the efficient kernel's, in values
_MAX_SHADOWED = 2**18  # values


def _size(tensor: Tensor) -> int:
    """Return its bytes, without those that broadcasting repeats."""
    sides = (side for side, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return prod(sides) * tensor.element_size() if tensor.numel() else 0


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


class _Shadows:
    def __init__(self) -> None:
        self._storages: dict[int, Any] = {}

    def of(self, tensor: Tensor) -> Tensor:
        """Return the host's tensor that holds this one's values."""
        if not tensor.is_meta:
            return tensor
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            zeros = torch.zeros(storage.nbytes(), dtype=torch.uint8)
            self._storages[id(storage)] = zeros.untyped_storage()
            weakref.finalize(storage, self._storages.pop, id(storage))
        place = self._storages[id(storage)], tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(*place)

    def on_device(self, values: Tensor) -> Tensor:
        tensor = torch.empty_like(values, device="meta")
        self.of(tensor).copy_(values)
        return tensor

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run an operator on the host, and put what it makes on the device."""
        shadow_args, shadow_kwargs = tree_map_only(Tensor, self.of, (args, kwargs))
        target = kwargs.get("device") or torch.device("meta")
        if "device" in kwargs:
            shadow_kwargs["device"] = torch.device("cpu")
        result = func(*shadow_args, **shadow_kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        return result if target.type == "cpu" else tree_map_only(Tensor, self.on_device, result)


_shadows = _Shadows()


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()
        self.waits = 0  # of the host for the device, a blocking copy between the two included

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, func.overloadpacket
        inputs = _tensors(
            (args, {k: v for k, v in kwargs.items() if k not in ("out", "grad_input")})
        )
        is_made_there = getattr(kwargs.get("device"), "type", None) == "meta"
        if func.is_view or not (is_made_there or any(each.is_meta for each in inputs)):
            return func(*args, **kwargs)
        if kind.__name__.startswith(("_foreach", "_fused")):
            result = func(*args, **kwargs)
            count = ceil(len(args[0]) / _TENSORS_IN_A_LAUNCH)
            self.launch(kind.__name__, inputs + _tensors(result), count)
            return result

        waits = _waits(kind, args, kwargs, inputs)
        self.waits += waits
        result = _shadows.run(func, args, kwargs) if waits else func(*args, **kwargs)
        outputs = _tensors(result)
        if kind.__name__.startswith(_LAUNCH_NOTHING):
            return result
        if not waits and all(each.numel() <= _MAX_SHADOWED for each in inputs + outputs):
            _copy_values(func, args, kwargs, outputs)
        if not any(tensor.is_meta and tensor.numel() for tensor in outputs):
            return result
        if kind in (aten.index_select, aten.index):  # only the chosen rows are read
            inputs[0] = outputs[0]
        elif kind in _SCATTERS:  # and only those are written
            inputs, outputs = inputs[1:], inputs[-1:]
        elif kind in _WRITE_ONLY + _SHAPE_ONLY:
            inputs = inputs[1:]
        self.launch(kind.__name__, inputs + outputs)
        return result

    def launch(self, name: str, tensors: list[Tensor], count: int = 1) -> None:
        self.kernels[name] += count
        self.bytes[name] += sum(map(_size, tensors))


def _waits(kind: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> bool:
    """Return whether the host waits for this operator. Refuse what CUDA would."""
    on_host = [each for each in inputs if each.is_cpu and (each.ndim or kind in _COPIES)]
    if kind in _COPIES:
        target = kwargs.get("device") or args[0].device
        is_non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        return target.type == "cpu" or (bool(on_host) and not is_non_blocking)
    if kind in _INDEXING and args[0].is_meta:
        return bool(on_host) or any(each.dtype == torch.bool for each in _tensors(args[1]))
    if on_host:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {kind}")
    return kind in _READS


def _copy_values(func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
    try:
        values = _tensors(_shadows.run(func, args, kwargs))
    except RuntimeError:  # a CPU lacks this operator, or this mix of dtypes
        return
    if not func._schema.is_mutable:
        for output, value in zip(outputs, values, strict=False):
            if output.shape == value.shape:
                _shadows.of(output).copy_(_shadows.of(value))


class _AsOnCuda(TorchFunctionMode):
    """Makes tensors from values as CUDA does, and casts as its autocast does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "new_tensor":
            kwargs = dict(dtype=args[0].dtype, device=args[0].device) | kwargs
            func, args = torch.tensor, args[1:]
        if func is torch.tensor and str(kwargs.get("device")) == "meta":
            return func(*args, **kwargs | dict(device="cpu")).to("meta")
        if name == "__getitem__" and isinstance(args[1], tuple):
            args = args[0], tuple(torch.tensor(i) if isinstance(i, list) else i for i in args[1])
        if name == "multi_head_attention_forward":  # its Python body calls the functions below
            with self, patch.object(F, "has_torch_function", lambda _: False):
                return func(*args, **kwargs)
        if torch.is_autocast_enabled("cuda") and name in _IN_16_BITS + _IN_32_BITS:
            dtype = torch.get_autocast_dtype("cuda") if name in _IN_16_BITS else torch.float32
            args, kwargs = tree_map_only(Tensor, lambda each: _cast(each, dtype), (args, kwargs))
        if func is F.scaled_dot_product_attention:
            return _efficient_attention(*args, **kwargs)
        return func(*args, **kwargs)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_meta and tensor.is_floating_point() else tensor


def _efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout: float,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """torch pads a bias whose lines are not aligned, and expands it over the batch."""
    if bias is not None:
        if any(step % _BIAS_ALIGNMENT for step in bias.stride()[:-1]):
            length = bias.shape[-1]
            bias = F.pad(bias, (0, -length % _BIAS_ALIGNMENT))[..., :length]
        bias = bias.expand(*query.shape[:3], key.shape[2])
    operator = aten._scaled_dot_product_efficient_attention
    return operator(query, key, value, bias, torch.is_grad_enabled(), dropout, scale=scale)[0]


@contextmanager
def autocast(
    device_type: str, dtype: torch.dtype | None = None, enabled: bool = True
) -> Iterator[None]:
    """Stands in for `torch.autocast`, which turns itself off where there is no GPU."""
    before = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", dtype or before[1])
    try:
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
        "torch.autocast": autocast,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.Tensor.is_cuda": property(lambda tensor: tensor.is_meta),
        "torch.Tensor.pin_memory": lambda tensor: tensor,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_: None,
        "torch.optim.optimizer._get_foreach_kernels_supported_devices": lambda: ["meta"],
        "torch.utils._foreach_utils._get_foreach_kernels_supported_devices": lambda: ["meta"],
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(patch.object(kernels, "unavailable_reason", lambda device: None))
        stack.enter_context(_AsOnCuda())
        yield stack.enter_context(counting)
