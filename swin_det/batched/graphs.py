"""Replay work as one CUDA graph for each shape of batch, and go on without where that fails."""

import gc
import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from swin_det.batched.packing import PackedBatch, PackedImages
from swin_det.errors import GraphError
from swin_det.ops.windows import pad_amount

Packed = TypeVar("Packed", PackedBatch, PackedImages)
Function = Callable[[Any], Tensor]  # of a packed batch on the device

MAX_GRAPHS = 256  # in training, where the one that was used longest ago then makes way
MAX_PREDICTION_GRAPHS = 64  # further shapes run without one
USES_BEFORE_CAPTURE = 2  # in prediction. A capture and its check cost about three plain passes.
_MAX_COUNTED_SHAPES = 4096
_LEAST_INPUT_BYTES, _ALIGNMENT = 2**26, 512
# A replay draws the same random numbers, but a GPU adds gradients in any order.
_OUTPUT_TOLERANCE, _STATE_TOLERANCE = 1e-2, 5e-2


class CudaRecorder:
    """The calls that only CUDA can run. All graphs share one pool of memory, and one stream."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def rehearse(self, work: Callable[[], Tensor], forbids_waits: bool = True) -> Tensor:
        """Run the work as usual, which compiles kernels and fills caches. Raise if the host waits
        in it, since torch promises no recovery from a capture that fails. That rule holds for the
        whole process, so it does not suit a program whose other threads may use the GPU."""
        earlier = torch.cuda.get_sync_debug_mode()
        with self._on_own_stream():
            torch.cuda.set_sync_debug_mode("error" if forbids_waits else earlier)
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(earlier)
        torch.cuda.synchronize()
        return result

    def capture(self, work: Callable[[], object]) -> Any:
        """Return a graph, whose `replay` does the work. Capturing runs none of it."""
        graph = torch.cuda.CUDAGraph()
        with self._on_own_stream(), _without_collection():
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


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python's collector might free an earlier run's graph, which would spoil a capture."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Graphs:
    """Calls a function of a packed batch by replaying graphs of it.

    Inputs and outputs pass through lasting buffers, so a graph keeps no tensor of its own alive.
    """

    def __init__(self, device: torch.device, logger: logging.Logger) -> None:
        self.device, self._logger, self._recorder = device, logger, CudaRecorder()
        self._graphs: OrderedDict[Any, tuple[Any, Tensor]] = OrderedDict()  # each with its output
        self._inputs = torch.empty(0, dtype=torch.uint8, device=device)
        self._has_failed = False

    def forget(self) -> None:
        """Drop all graphs, as the function has changed."""
        self._drop_graphs()

    def require_working_device(self) -> None:
        if not self._recorder.device_works():
            raise GraphError()

    def _attempt(self, work: Callable[[], Tensor]) -> Tensor | None:
        """Return None once graphs have failed. A fault of the function itself comes again when the
        caller runs it plainly."""
        if self._has_failed:
            return None
        try:
            return work()
        except Exception as error:
            self._has_failed = True
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            self._logger.warning(f"The run goes on without CUDA graphs: {cause}.")
            self.require_working_device()
        self.forget()  # here, where the error no longer holds on to the failed step's memory
        return None

    def _drop_graphs(self) -> None:
        self._graphs.clear()
        self._recorder.renew_pool()

    def _placed(self, batch: Packed) -> Packed:
        """Copy the batch into the buffer that all graphs read. The masks come last, so each
        tensor's place follows from the shapes of the others."""
        lengths: list[int] = [each.nbytes + pad_amount(each.nbytes, _ALIGNMENT) for each in batch]
        if sum(lengths) > len(self._inputs):
            self._drop_graphs()
            self._inputs = self._inputs.new_empty(max(2 * sum(lengths), _LEAST_INPUT_BYTES))
        parts = self._inputs.split([*lengths[:-1], len(self._inputs) - sum(lengths[:-1])])
        placed = []
        for part, each in zip(parts, batch, strict=True):
            view = part[: each.nbytes].view(each.dtype).as_strided(each.shape, each.stride())
            placed.append(view.copy_(each, non_blocking=True))
        if isinstance(batch, PackedBatch):
            placed[-1] = parts[-1]
        return type(batch)(*placed)

    def _capture(self, key: Any, work: Callable[[], Tensor], output: Tensor) -> None:
        self._recorder.release_memory()  # such as a validation's
        self._graphs[key] = self._recorder.capture(lambda: output.copy_(work())), output

    def _replay(self, key: Any) -> Tensor:
        self._graphs.move_to_end(key)
        graph, output = self._graphs[key]
        graph.replay()
        return output.clone()


class TrainingGraphs(_Graphs):
    """Each shape is captured at once: a plain step beside the pool would need the memory twice."""

    _output: Tensor | None = None  # until a replay has been checked

    def run(self, function: Function, batch: PackedBatch, state: Sequence[Tensor]) -> Tensor | None:
        """Return the function's result, or None if the caller has to run it.

        It returns one tensor of a fixed shape, and may change only the tensors in `state`.
        """
        return self._attempt(partial(self._run, function, batch, state))

    def forget(self) -> None:
        self._output = None
        super().forget()

    def _run(self, function: Function, batch: PackedBatch, state: Sequence[Tensor]) -> Tensor:
        inputs = self._placed(batch)
        key, work = _layout_of(inputs), partial(function, inputs)
        if self._output is None:
            return self._checked(key, work, state)
        if key not in self._graphs:
            self._capture(key, work, self._output)
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        return self._replay(key)

    def _checked(self, key: Any, work: Callable[[], Tensor], state: Sequence[Tensor]) -> Tensor:
        """Run the step plainly and then as a graph, from the same state, and compare the two."""
        before, gpus = [each.clone() for each in state], [self.device] * self._inputs.is_cuda
        try:
            with torch.random.fork_rng(gpus):
                expected = self._recorder.rehearse(work)
            after = [each.clone() for each in state]
            if not all(each.isfinite().all() for each in (expected, *after)):
                return expected  # it would prove nothing, so the next step is checked
            _restore(state, before)
            output = torch.full_like(expected, torch.nan)
            with torch.random.fork_rng(gpus):
                self._capture(key, work, output)
                found = self._replay(key)
            _require_same(found, expected, all(map(_has_changed_alike, state, after, before)))
        except Exception:
            with suppress(RuntimeError):  # the device may be lost, which the caller finds out
                _restore(state, before)
            raise
        del before, after
        self._recorder.release_memory()
        self._output = output
        return found


class PredictionGraphs(_Graphs):
    """A shape is captured only once it recurs, as in a video. Each new graph is checked."""

    def __init__(self, device: torch.device, logger: logging.Logger) -> None:
        super().__init__(device, logger)
        self._uses: Counter[Any] = Counter()

    def run(self, function: Function, images: PackedImages, variant: str) -> Tensor | None:
        """Return the function's result, or None if the caller has to run it.

        `variant` differs between functions that compute different things.
        """
        key = _layout_of(images), variant
        if key not in self._graphs:
            if len(self._uses) >= _MAX_COUNTED_SHAPES:
                self._uses.clear()
            self._uses[key] += 1
            if self._uses[key] <= USES_BEFORE_CAPTURE or len(self._graphs) >= MAX_PREDICTION_GRAPHS:
                return None
        return self._attempt(partial(self._run, function, images, key))

    def _run(self, function: Function, images: PackedImages, key: Any) -> Tensor:
        work = partial(function, self._placed(images))
        if key not in self._graphs:
            expected = self._recorder.rehearse(work, forbids_waits=False)
            self._capture(key, work, torch.full_like(expected, torch.inf))
            _require_same(self._replay(key), expected)
        return self._replay(key)


def _layout_of(batch: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple((each.shape, each.stride(), each.dtype) for each in batch)


def _require_same(found: Tensor, expected: Tensor, is_state_same: bool = True) -> None:
    is_same = torch.allclose(found, expected, _OUTPUT_TOLERANCE, _OUTPUT_TOLERANCE / 10, True)
    if not (is_same and is_state_same):
        raise RuntimeError("the first replay differs from the plain step")


def _restore(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.copy_(value)


def _has_changed_alike(found: Tensor, expected: Tensor, before: Tensor) -> bool:
    error, change = ((each - expected).float().norm() for each in (found, before))
    return bool(error <= _STATE_TOLERANCE * change)
