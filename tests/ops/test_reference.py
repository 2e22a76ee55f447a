"""The reference against the definition, written for one token at a time."""

from itertools import product

import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_det.ops import reference
from swin_det.ops.windows import relative_position_bias
from tests.helpers import assert_close


def attend_token_by_token(qkv, qkv_bias, table, window, shift, scale):
    height, width, channels = qkv.shape
    heads = table.shape[1]
    padded = [side + -side % step for side, step in zip((height, width), window, strict=True)]

    def token(y, x):
        return (qkv[y, x] if y < height and x < width else qkv_bias).view(3, heads, -1)

    def rolled(place):
        return [(p - s) % side for p, s, side in zip(place, shift, padded, strict=True)]

    output = torch.zeros(height, width, channels // 3)
    for query in product(range(height), range(width)):
        logits, values = [], []
        for key in product(*map(range, padded)):
            (qy, qx), (ky, kx) = rolled(query), rolled(key)
            if (qy // window[0], qx // window[1]) != (ky // window[0], kx // window[1]):
                continue
            row = (qy - ky + window[0] - 1) * (2 * window[1] - 1) + qx - kx + window[1] - 1
            neighbours = (query[0] - key[0], query[1] - key[1]) == (qy - ky, qx - kx)
            logit = (token(*query)[0] * token(*key)[1]).sum(-1) * scale + table[row]
            logits.append(logit if neighbours else logit - 100)
            values.append(token(*key)[2])
        weights = torch.stack(logits).softmax(0)  # [keys, heads]
        output[query] = (weights[..., None] * torch.stack(values)).sum(0).flatten()
    return output


@given(
    size=st.tuples(st.integers(1, 8), st.integers(1, 8)),
    window=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    shifted=st.booleans(),
)
def test_equals_the_definition(size, window, shifted):
    qkv, qkv_bias = torch.randn(*size, 12), torch.randn(12)
    table = torch.randn((2 * window[0] - 1) * (2 * window[1] - 1), 2)
    shift = (window[0] // 2, window[1] // 2) if shifted else (0, 0)
    actual = reference.window_attention(qkv[None], qkv_bias, table, window, shift, 0.7, 0.0)
    assert_close(actual[0], attend_token_by_token(qkv, qkv_bias, table, window, shift, 0.7))


def test_rows_of_the_bias_table():
    assert relative_position_bias(torch.arange(9)[:, None], (2, 2))[0, 0].tolist() == [4, 3, 1, 0]
    rows = relative_position_bias(torch.arange(529)[:, None], (12, 12))
    assert rows.unique().tolist() == list(range(529))
