"""The path that a GPU takes, on the meta device: it has no values, so the host cannot read any."""

import json
import sys
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks import gpu_counts, peers
from benchmarks.__main__ import main
from swin_det.ops import reference, sdpa, window_slots, windows
from tests.helpers import narrow_trunk, weighted_sum

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Watch(TorchDispatchMode):
    """Counts the bytes alive on the device, and the operations that take host tensors there."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.copies = {}, 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, torch.Tensor)]
        if len({tensor.device for tensor in tensors if tensor.ndim}) > 1:
            self.copies.append(operation)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.alive:
                    self.alive[id(storage)] = storage.nbytes()
                    weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize("train", [False, True])
def test_a_step_neither_reads_from_the_device_nor_copies_to_it(train):
    model = narrow_trunk(drop_path_rate=0.2).to("meta").train(train)
    with Watch() as watch, torch.set_grad_enabled(train):
        outputs = model(torch.empty(2, 3, 203, 331, device="meta"))
        if train:
            sum(output.sum() for output in outputs).backward()
    assert watch.peak and watch.copies == []


def inference_peak(model, size=(2560, 3840)):
    model.to("meta").eval()
    with Watch() as watch, torch.no_grad():
        model(torch.empty(1, 3, *size, device="meta"))
    return watch.peak


@pytest.mark.slow
def test_inference_on_a_large_image_takes_under_half_of_mmdets_memory():
    pytest.importorskip("mmdet")
    theirs = inference_peak(peers.BUILDERS["mmdet"](peers.TINY))
    assert inference_peak(peers.ours(peers.TINY, "sdpa")) < 0.5 * theirs
    pytest.importorskip("triton")
    with gpu_counts.as_on_a_gpu():
        assert inference_peak(peers.ours(peers.TINY)) < 0.5 * theirs


def test_a_custom_op_leaves_nothing_in_the_cache():
    windows._cached_chunks.cache_clear()
    windows.window_chunks(torch.empty(1, 9, 9, 8, device="meta"), (7, 7), (3, 3), cached=False)
    assert windows._cached_chunks.cache_info().currsize == 0


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 12), st.integers(1, 12)),
    st.tuples(st.integers(1, 5), st.integers(1, 5)),
    st.booleans(),
    st.booleans(),
)
def test_its_attention_equals_the_reference(monkeypatch, shape, window, shifted, has_bias):
    monkeypatch.setattr(window_slots, "suits", lambda *_: True)
    shift = (window[0] // 2, window[1] // 2) if shifted else (0, 0)
    inputs = [torch.randn(*shape, 48), torch.randn((2 * window[0] - 1) * (2 * window[1] - 1), 2)]
    inputs += [torch.randn(48)] * has_bias
    results = []
    for backend in (sdpa, reference):
        qkv, table, *bias = leaves = [
            each.to(DEVICE, copy=True).requires_grad_() for each in inputs
        ]
        output = backend.window_attention(qkv, next(iter(bias), None), table, window, shift, 0.4, 0)
        results.append([output, *torch.autograd.grad(weighted_sum([output]), leaves)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_the_counts_of_a_step_that_can_be_worked_out_by_hand():
    rows, index = torch.empty(100, 10, device="meta"), torch.arange(5, device="meta")
    with gpu_counts.Counting() as counting:
        (rows.t() + rows[0, :, None]).index_select(0, index)
        torch.ones(3).to("meta")
    assert counting.bytes["add"] == 4 * (1000 + 10 + 1000)
    assert counting.bytes["index_select"] == 4 * 500 * 2 + 8 * 5
    assert (counting.kernels.total(), counting.waits) == (3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("amp", [False, True])
def test_a_step_at_a_new_size_asks_less_of_a_gpu_than_mmdets(amp):
    pytest.importorskip("mmdet")
    theirs, *ours = (
        gpu_counts.counts_of(name, 2, (800, 1216), amp) for name in ("mmdet", *gpu_counts.OURS)
    )
    for counts in ours:
        assert counts.kernels <= theirs.kernels and counts.bytes <= 0.85 * theirs.bytes
        assert counts.waits == 0


@pytest.mark.slow
def test_whole_steps_launch_few_kernels_and_hardly_wait(monkeypatch, capsys):
    pytest.importorskip("mmdet")
    pytest.importorskip("triton")
    monkeypatch.setattr(sys, "argv", ["benchmarks", "gpu-counts", "--json"])
    main()
    rows = {row.pop("case"): row for row in json.loads(capsys.readouterr().out)}
    assert all(rows[f"{name}-train"]["waits"] == 0 for name in ("mask-rcnn", "cascade", "lite"))
    assert 1000 < rows["mask-rcnn-train"]["kernels"] <= 1800
    for case in ("dino-train", "mask2former-train"):
        assert 1000 < rows[case]["kernels"] <= 0.4 * rows[f"{case}-mmdet"]["kernels"]
        assert rows[case]["waits"] <= 10 < 200 < rows[f"{case}-mmdet"]["waits"]
