"""Deformable attention against mmcv's torch version, which is `grid_sample`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swin_det.ops import deformable
from tests.helpers import assert_all_close

mmcv_ops = pytest.importorskip("mmcv.ops.multi_scale_deform_attn")
OURS = mmcv_ops.multi_scale_deformable_attn_pytorch
MMCVS = OURS.__wrapped__
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=4)


def inputs_for(sizes, batch=2, queries=7, heads=3, points=2, dtype=torch.float32):
    """Half of the points lie outside their map."""
    value = torch.randn(batch, sum(h * w for h, w in sizes), heads, 5)
    locations = torch.rand(batch, queries, heads, len(sizes), points, 2) * 1.5 - 0.25
    locations[:, 0] *= 1000
    return [each.to(DEVICE, dtype) for each in (value, locations, torch.rand(locations.shape[:5]))]


def output_and_gradients(function, sizes, *inputs):
    value, locations, weights = leaves = [each.clone().requires_grad_() for each in inputs]
    output = function(value, torch.tensor(sizes), locations, weights)
    grad = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)
    return [output, *torch.autograd.grad(output, leaves, grad)]


@given(SIZES, st.integers(1, 3), st.integers(1, 4), st.integers(1, 4), st.integers(1, 200))
def test_output_and_all_three_gradients(monkeypatch, sizes, batch, heads, points, chunk):
    for name in ("_CPU_CHUNK_SAMPLES", "_GPU_CHUNK_SAMPLES"):
        monkeypatch.setattr(deformable, name, chunk)
    inputs = inputs_for(sizes, batch, 7, heads, points, torch.float64)
    ours, theirs = (output_and_gradients(each, sizes, *inputs) for each in (OURS, MMCVS))
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-10)


@given(SIZES)
def test_on_pixels_centres_and_edges_where_an_untrained_layer_samples(sizes):
    value, locations, weights = inputs_for(sizes, queries=40)
    sides = torch.tensor(sizes, device=DEVICE).flip(1)[:, None]
    locations = (locations * sides * 2).round() / 2 / sides
    ours, theirs = (
        output_and_gradients(f, sizes, value, locations, weights) for f in (OURS, MMCVS)
    )
    assert_all_close(ours, theirs)


@pytest.mark.parametrize("narrow", [(0, 2), (0, 1, 2)], ids=["as the layer calls it", "all"])
def test_under_autocast(narrow):
    sizes = [(6, 5), (3, 3)]
    inputs = [each.bfloat16() if n in narrow else each for n, each in enumerate(inputs_for(sizes))]
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = output_and_gradients(OURS, sizes, *inputs)
        # mmcv's output is fp32, which the next layer rounds.
        theirs = output_and_gradients(lambda *given: MMCVS(*given).bfloat16(), sizes, *inputs)
    torch.testing.assert_close(ours, theirs, rtol=2**-6, atol=1e-4)  # two steps of bf16


@pytest.mark.usefixtures("with_kernels")
@settings(max_examples=6)
@given(SIZES, st.integers(1, 2), st.integers(1, 3), st.integers(1, 3))
def test_the_kernel_equals_mmcvs(sizes, batch, heads, points):
    inputs = inputs_for(sizes, batch, 7, heads, points)
    assert_all_close(*(output_and_gradients(each, sizes, *inputs) for each in (OURS, MMCVS)))


@pytest.mark.usefixtures("with_kernels", "interpreter_knows_bf16")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_on_a_gpu_mmcvs_layer_keeps_the_places_in_fp32(dtype):
    """In 16 bits, a place on a map this wide would be off by a pixel or more."""
    sizes = [(2, 3000)]
    value, locations, weights = inputs_for(sizes)
    value, weights = value.to(dtype), weights.to(dtype)

    def as_the_layer_calls_it(value, sizes, *others):
        return mmcv_ops.MultiScaleDeformableAttnFunction.apply(value, sizes, None, *others, 64)

    ours = output_and_gradients(as_the_layer_calls_it, sizes, value, locations, weights)
    theirs = output_and_gradients(MMCVS, sizes, value.float(), locations, weights.float())
    assert [each.dtype for each in ours] == [dtype, dtype, torch.float32, dtype]
    assert_all_close(ours, theirs, 2 * torch.finfo(dtype).eps)


def test_a_nan_point_spoils_its_own_query_only():
    value, locations, weights = inputs_for([(4, 4)])
    locations[0, 3, 0, 0, 0, 1], locations[0, 4, 0, 0, 0] = torch.nan, torch.inf
    spoilt = deformable.deformable_attention(value, [(4, 4)], locations, weights).isnan().any(2)
    assert spoilt.nonzero().tolist() == [[0, 3]]


def test_mmcvs_layer_gets_it_and_a_trace_does_not(monkeypatch):
    layer = mmcv_ops.MultiScaleDeformableAttention(16, 2, 1, 2, batch_first=True).eval()
    places = dict(reference_points=torch.rand(1, 12, 1, 2), spatial_shapes=torch.tensor([[3, 4]]))
    calls, forward = [], deformable._Attention.apply
    monkeypatch.setattr(deformable._Attention, "apply", lambda *a: calls.append(1) or forward(*a))
    output = layer.requires_grad_(False)(query := torch.randn(1, 12, 16), **places)
    traced = torch.jit.trace(lambda query: layer(query, **places), query, check_trace=False)
    assert calls == [1]
    assert_all_close([output], [traced(query)])


def test_the_backward_pass_holds_only_the_inputs():
    inputs, saved = [each.requires_grad_() for each in inputs_for([(4, 4)])], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        deformable.deformable_attention(inputs[0], [(4, 4)], *inputs[1:])
    saved = [each for each in saved if each.is_floating_point()]  # beside the levels' sizes
    assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in inputs]
