"""Each back end against the reference. Without a GPU, Triton's interpreter runs the kernels."""

from importlib.util import find_spec

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from swin_det.ops import reference, sdpa, triton_attention
from swin_det.ops.attention_choice import without_cudnn_attention
from tests.helpers import (
    DEVICE,
    GRADIENT_TOLERANCE,
    assert_all_close,
    assert_close,
    narrow_trunk,
    one_and_sweep,
    weighted_sum,
)

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
FAST = [
    pytest.param(sdpa, id="sdpa"),
    pytest.param(triton_attention, id="triton", marks=[needs_triton, pytest.mark.slow]),
]
FAST_WITH_TRITON_IN_SWEEP = [
    FAST[0],
    pytest.param(triton_attention, id="triton", marks=[needs_triton, pytest.mark.sweep]),
]


def random_inputs(batch, size, window, heads, head_width):
    channels, offsets = 3 * heads * head_width, (2 * window[0] - 1) * (2 * window[1] - 1)
    shapes = [(batch, *size, channels), (channels,), (offsets, heads)]
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def run(backend, inputs, window, shifted, scale=0.3):
    shift = (window[0] // 2, window[1] // 2) if shifted else (0, 0)
    output = backend.window_attention(*inputs, window, shift, scale, 0.0)
    given = [tensor for tensor in inputs if tensor is not None]
    return output, torch.autograd.grad(weighted_sum([output]), given)


def assert_equals_the_reference(backend, inputs, window, shifted, scale=0.3):
    actual, expected = (run(each, inputs, window, shifted, scale) for each in (backend, reference))
    assert_close(actual[0], expected[0])
    assert_all_close(actual[1], expected[1], GRADIENT_TOLERANCE)


@pytest.mark.parametrize("backend", FAST_WITH_TRITON_IN_SWEEP)
@settings(max_examples=15)
@given(
    batch=st.integers(1, 2),
    size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    window=st.tuples(st.integers(3, 12), st.integers(2, 12)),
    shifted=st.booleans(),
    heads=st.integers(1, 3),
    head_width=st.sampled_from([5, 16, 32]),
)
@example(batch=2, size=(15, 22), window=(7, 7), shifted=True, heads=3, head_width=32)
@example(batch=1, size=(13, 25), window=(12, 12), shifted=True, heads=2, head_width=32)
@example(batch=2, size=(1, 2), window=(2, 1), shifted=False, heads=1, head_width=64)
def test_equals_the_reference(
    backend, batch, size, window, shifted, heads, head_width, like_a_large_input
):
    inputs = random_inputs(batch, size, window, heads, head_width)
    assert_equals_the_reference(backend, inputs, window, shifted)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("case", ["no qkv bias", "strided", "logits past the mask", "one program"])
def test_unusual_inputs(backend, case, monkeypatch):
    qkv, qkv_bias, table = random_inputs(2, (9, 11), (4, 5), heads=2, head_width=8)
    if case == "one program":  # which then loops over every window
        monkeypatch.setattr(triton_attention, "_BACKWARD_PROGRAMS", 1)
    inputs = [qkv.transpose(1, 2) if case == "strided" else qkv, qkv_bias, table]
    inputs[1] = None if case == "no qkv bias" else qkv_bias
    scale = 30.0 if case == "logits past the mask" else 0.3
    assert_equals_the_reference(backend, inputs, (4, 5), True, scale)


@pytest.mark.usefixtures("interpreter_knows_bf16")
@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("side", one_and_sweep(7, 12))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_inputs_are_right_to_a_few_roundings(backend, side, dtype):
    qkv, qkv_bias, table = random_inputs(
        1, (13, 16), window := (side, side), heads=2, head_width=32
    )
    narrow = [qkv.to(dtype), qkv_bias.to(dtype).float(), table]
    output, gradients = run(backend, narrow, window, True, 32**-0.5)
    expected = run(reference, [tensor.float() for tensor in narrow], window, True, 32**-0.5)
    assert [tensor.dtype for tensor in (output, *gradients)] == [dtype] * 2 + [torch.float32] * 2
    assert_all_close([output, *gradients], [expected[0], *expected[1]], 4 * torch.finfo(dtype).eps)


@needs_triton
@pytest.mark.parametrize(
    ("changes", "reason"),
    [(dict(attn_drop_rate=0.1), "dropout"), (dict(window_size=(13, 13)), "13x13")],
)
def test_an_obstacle_raises_by_name(changes, reason):
    images = torch.randn(1, 3, 20, 20, device=DEVICE)
    with pytest.raises(ValueError, match=f"attention='triton'.*{reason}"):
        narrow_trunk(attention="triton", **changes)(images)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_attention_dropout_is_random_and_unbiased(mode):
    qkv, *others = random_inputs(1, (3, 5), (4, 4), heads=1, head_width=8)
    arguments = (*others, (4, 4), (0, 0), 0.1)
    with mode():
        dropped = sdpa.window_attention(qkv.expand(4000, -1, -1, -1), *arguments, 0.3)
    assert not torch.equal(dropped[0], dropped[1])
    assert_close(dropped.mean(0), reference.window_attention(qkv, *arguments, 0.0)[0], 0.03)


@pytest.mark.parametrize("was_on", [True, False])
def test_overlapping_threads_leave_torchs_choice_of_attention_as_it_was(was_on):
    cuda = torch.backends.cuda
    earlier = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(was_on)
    try:
        first, second = without_cudnn_attention(), without_cudnn_attention()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)  # the first one in is the first one out
        assert not cuda.cudnn_sdp_enabled() and cuda.flash_sdp_enabled()
        second.__exit__(None, None, None)
        assert cuda.cudnn_sdp_enabled() == was_on and cuda.flash_sdp_enabled()
    finally:
        cuda.enable_cudnn_sdp(earlier)
