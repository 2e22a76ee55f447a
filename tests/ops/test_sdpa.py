import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_det.ops import reference, sdpa
from tests.helpers import DEVICE, GRADIENT_TOLERANCE, assert_all_close, assert_close, weighted_sum


@given(
    batch=st.integers(1, 3),
    size=st.tuples(st.integers(1, 30), st.integers(1, 30)),
    window=st.tuples(st.integers(2, 12), st.integers(1, 12)),
    shifted=st.booleans(),
    heads=st.integers(1, 3),
)
def test_equals_the_reference(batch, size, window, shifted, heads):
    shapes = [(batch, *size, 24 * heads), (24 * heads,)]
    shapes.append(((2 * window[0] - 1) * (2 * window[1] - 1), heads))
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    shift = (window[0] // 2, window[1] // 2) if shifted else (0, 0)
    actual, expected = (
        backend.window_attention(*inputs, window, shift, 0.3, 0.0) for backend in (sdpa, reference)
    )
    assert_close(actual, expected)
    gradients = (torch.autograd.grad(weighted_sum([out]), inputs) for out in (actual, expected))
    assert_all_close(*gradients, GRADIENT_TOLERANCE)
