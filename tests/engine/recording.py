"""A CUDA graph's stand-in on a CPU: operators are recorded once, and run again on the same memory.

As in a real graph, whatever the host worked out during the capture is baked in. Each kernel's twin
is one entry, as its kernel would be.
"""

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from swin_det.ops import kernels, triton_attention

aten = torch.ops.aten
WAITS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2)


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def storage_of(tensor):
    return tensor.untyped_storage().data_ptr()


class Graph(TorchDispatchMode):
    def __init__(self, is_rehearsal=False):
        super().__init__()
        self.calls, self.replays, self.is_rehearsal = [], 0, is_rehearsal
        self.made, self.changed = set(), []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_upload = operator is aten.lift_fresh.default and not self.is_rehearsal
        if operator.overloadpacket in WAITS or is_upload:
            raise RuntimeError(f"called a synchronizing operation, {operator}")
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        parameters = operator._schema.arguments
        given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
        self.changed += [
            (t, t.clone()) for t in tensors_in(written) if storage_of(t) not in self.made
        ]
        return self.record(operator, args, kwargs)

    def record(self, function, args, kwargs):
        result = function(*args, **kwargs)
        taken = set(map(storage_of, tensors_in((args, kwargs))))
        self.made |= set(map(storage_of, tensors_in(result))) - taken
        self.calls.append(
            (function, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result)))
        )
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for function, args, kwargs, result in self.calls:
            for old, new in zip(
                tensors_in(result), tensors_in(function(*args, **kwargs)), strict=True
            ):
                old.copy_(new)


class Recorder:
    """Takes the place of `CudaRecorder`."""

    def __init__(self):
        self.graphs, self.works = [], True

    def rehearse(self, work, forbids_waits=True):
        with Graph(is_rehearsal=True):
            return work()

    def capture(self, work):
        graph = Graph()
        try:
            with torch.random.fork_rng([]), graph:
                work()
        finally:  # capturing runs nothing
            for tensor, value in reversed(graph.changed):
                tensor.data.copy_(value)
        self.graphs.append(graph)
        return graph

    def device_works(self):
        return self.works

    def renew_pool(self):
        pass

    release_memory = renew_pool


def as_one_call(function):
    def call(*args):
        graphs = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, Graph)]
        with _disable_current_modes(), torch.autocast("cpu", enabled=False):
            return graphs[0].record(function, args, {}) if graphs else function(*args)

    return call


def use_twins_as_kernels(patch):
    patch.setattr(kernels, "unavailable_reason", lambda device: None)
    patch.setattr(kernels, "launcher_of", as_one_call)
    for name in ("attend", "gradients"):
        patch.setattr(triton_attention, name, as_one_call(getattr(triton_attention, name)))
