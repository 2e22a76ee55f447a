"""Replay a step as one CUDA graph for each shape of batch, and go on without where that fails."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from swin_det.batched.packing import PackedBatch
from swin_det.errors import GraphError
from swin_det.ops.windows import pad_amount

Function = Callable[[PackedBatch], Tensor]

MAX_GRAPHS = 256  # the one that was used longest ago then makes way
_LEAST_INPUT_BYTES, _ALIGNMENT = 2**26, 512
# A replay draws the same random numbers, but a GPU adds gradients in any order.
_OUTPUT_TOLERANCE, _STATE_TOLERANCE = 1e-2, 5e-2


class CudaRecorder:
    """The calls that only CUDA can run. All graphs share one pool of memory, and one stream."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def rehearse(self, work: Callable[[], Tensor]) -> Tensor:
        """Run the work as usual, which compiles kernels and fills caches. Raise if the host waits
        in it, since torch promises no recovery from a capture that fails."""
        earlier = torch.cuda.get_sync_debug_mode()
        with self._on_own_stream():
            torch.cuda.set_sync_debug_mode("error")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(earlier)
        torch.cuda.synchronize()
        return result

    def capture(self, work: Callable[[], object]) -> Any:
        """Return a graph, whose `replay` does the work. Capturing runs none of it."""
        graph = torch.cuda.CUDAGraph()
        with self._on_own_stream():
            # The loader's thread pins memory meanwhile, which the default mode would refuse.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph)
                raise
        return graph

    def _abandon(self, graph: Any) -> None:
        """Until a capture is ended, every CUDA call of the thread fails. Where ending it raises,
        torch leaves its allocator and its generator as if capturing."""
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(AttributeError, RuntimeError):
                torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            other = torch.cuda.CUDAGraph()  # a capture that succeeds puts the generator right
            other.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device="cuda")
            other.capture_end()

    def renew_pool(self) -> None:
        """Call once all graphs are gone, as torch cannot capture into their pool again."""
        self._pool = torch.cuda.graph_pool_handle()
        self.release_memory()

    def release_memory(self) -> None:
        """What torch caches outside the pool could not serve a graph, and the other way round."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def device_works(self) -> bool:
        try:
            torch.rand(1, device="cuda").item()
        except RuntimeError:
            return False
        return True

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)


class Graphs:
    """Calls a function of a packed batch by replaying graphs of it.

    The function returns one tensor of a fixed shape, and may change only the tensors in `state`.
    Inputs and outputs pass through lasting buffers, so a graph keeps no tensor of its own alive.
    """

    def __init__(self, device: torch.device, logger: logging.Logger) -> None:
        self._device, self._logger, self._recorder = device, logger, CudaRecorder()
        self._graphs: OrderedDict[tuple[Any, ...], Any] = OrderedDict()
        self._inputs = torch.empty(0, dtype=torch.uint8, device=device)
        self._output: Tensor | None = None  # until a replay has been checked
        self._has_failed = False

    def run(self, function: Function, batch: PackedBatch, state: Sequence[Tensor]) -> Tensor:
        if not self._has_failed:
            try:
                inputs = self._placed(batch)
                if self._output is None:
                    return self._checked(function, inputs, state)
                return self._replayed(function, inputs, self._output)
            except Exception as error:  # a fault of the step itself comes again below
                self._has_failed = True
                cause = str(error).strip().partition("\n")[0].rstrip(".")
                self._logger.warning(f"The run goes on without CUDA graphs: {cause}.")
                self.require_working_device()
            self.forget()  # here, where the error no longer holds on to the failed step's memory
        return function(batch.to(self._device))

    def forget(self) -> None:
        """Drop all graphs, as the function has changed. The next replay is checked anew."""
        self._output = None
        self._drop_graphs()

    def require_working_device(self) -> None:
        if not self._recorder.device_works():
            raise GraphError()

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        self._recorder.renew_pool()

    def _placed(self, batch: PackedBatch) -> PackedBatch:
        """Copy the batch into the buffer that all graphs read. The masks come last, so each
        tensor's place follows from the shapes of the others."""
        lengths = [each.nbytes + pad_amount(each.nbytes, _ALIGNMENT) for each in batch]
        if sum(lengths) > len(self._inputs):
            self._drop_graphs()
            self._inputs = self._inputs.new_empty(max(2 * sum(lengths), _LEAST_INPUT_BYTES))
        parts = self._inputs.split([*lengths[:-1], len(self._inputs) - sum(lengths[:-1])])
        placed = [
            part[: each.nbytes].view(each.dtype).view(each.shape).copy_(each, non_blocking=True)
            for part, each in zip(parts, batch, strict=True)
        ]
        return PackedBatch(*placed)._replace(masks=parts[-1])

    def _replayed(self, function: Function, inputs: PackedBatch, output: Tensor) -> Tensor:
        shape = tuple((each.shape, each.dtype) for each in inputs)
        if shape not in self._graphs:
            # It is captured at once: a plain step beside the pool would need the memory twice.
            self._recorder.release_memory()  # such as a validation's
            self._graphs[shape] = self._recorder.capture(lambda: output.copy_(function(inputs)))
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(shape)
        self._graphs[shape].replay()
        return output.clone()

    def _checked(self, function: Function, inputs: PackedBatch, state: Sequence[Tensor]) -> Tensor:
        """Run the step plainly and then as a graph, from the same state, and compare the two."""
        before, gpus = [each.clone() for each in state], [self._device] * inputs.pixels.is_cuda
        try:
            with torch.random.fork_rng(gpus):
                expected = self._recorder.rehearse(lambda: function(inputs))
            after = [each.clone() for each in state]
            if not all(each.isfinite().all() for each in (expected, *after)):
                return expected  # it would prove nothing, so the next step is checked
            _restore(state, before)
            output = torch.full_like(expected, torch.nan)
            with torch.random.fork_rng(gpus):
                found = self._replayed(function, inputs, output)
            is_same = torch.allclose(found, expected, _OUTPUT_TOLERANCE, _OUTPUT_TOLERANCE / 10)
            if not (is_same and all(map(_has_changed_alike, state, after, before))):
                raise RuntimeError("the first replay differs from the plain step")
        except Exception:
            with suppress(RuntimeError):  # the device may be lost, which the caller finds out
                _restore(state, before)
            raise
        del before, after
        self._recorder.release_memory()
        self._output = output
        return found


def _restore(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _has_changed_alike(found: Tensor, expected: Tensor, before: Tensor) -> bool:
    error, change = ((each - expected).float().norm() for each in (found, before))
    return bool(error <= _STATE_TOLERANCE * change)
