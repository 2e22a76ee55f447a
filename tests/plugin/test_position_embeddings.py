import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from swin_det import SinePositionEmbedding, SwinBackbone
from tests.helpers import NARROW, assert_all_close, assert_close, randomized
from tests.oracles import mmdet_swin

from mmdet.models.layers import SinePositionalEncoding


@given(
    size=st.tuples(st.integers(2, 30), st.integers(2, 30)),
    pairs=st.integers(1, 20),
    options=st.sampled_from(
        [{}, dict(normalize=True), dict(normalize=True, scale=3.0, temperature=20)]
    ),
)
def test_sine_equals_mmdets(size, pairs, options):
    ours, theirs = (
        c(2 * pairs, **options) for c in (SinePositionEmbedding, SinePositionalEncoding)
    )
    maps, mask = torch.zeros(2, 5, *size), torch.zeros(2, *size, dtype=torch.bool)
    mask[1, size[0] // 2 :] = mask[1, :, -1] = True
    assert_close(ours(maps), theirs(None, maps))
    assert_close(ours(mask), theirs(mask))
    assert_close(ours(maps, mask), theirs(mask))


def test_sine_shape_and_arguments():
    assert SinePositionEmbedding(128)(torch.zeros(1, 1024, 21, 42)).shape == (1, 256, 21, 42)
    with pytest.raises(ValueError, match=r"scale.*normalize"):
        SinePositionEmbedding(scale=1.0)
    with pytest.raises(ValueError, match="mask"):
        SinePositionEmbedding()(torch.zeros(1, 3, 4, 4), torch.zeros(1, 8, 8))


@pytest.mark.parametrize("kind", ["sine", "learned"])
def test_the_backbone_adds_positions_at_any_size(kind):
    """The oracle is mmdet's class, built for this very size and given the expected positions."""
    theirs = mmdet_swin(use_abs_pos_embed=True, pretrain_img_size=(96, 160))
    ours = randomized(SwinBackbone(**NARROW, position_embedding=kind))
    weights = theirs.state_dict()
    del weights["absolute_pos_embed"]
    ours.load_state_dict(weights, strict=False)
    if kind == "sine":
        positions = SinePositionalEncoding(4)(torch.zeros(1, 24, 40))
    else:
        positions = F.interpolate(ours.absolute_pos_embed, (24, 40), mode="bicubic")
    theirs.absolute_pos_embed.data = positions.flatten(2).mT
    images = torch.randn(2, 3, 96, 160)
    assert_all_close(ours(images), theirs(images))
