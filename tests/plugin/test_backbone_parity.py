import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from swin_det import SwinBackbone
from swin_det.weights.layouts import split_at
from tests.helpers import GRADIENT_TOLERANCE, assert_all_close, one_and_sweep, outputs_and_gradients
from tests.oracles import HUB_TINY, twins


def assert_same_function(ours, theirs, images):
    outputs, gradients = outputs_and_gradients(ours, images)
    expected_outputs, expected_gradients = outputs_and_gradients(theirs, images)
    assert_all_close(outputs, expected_outputs)
    renamed = split_at(expected_gradients, "")
    assert_all_close(gradients, renamed.swin | renamed.others, GRADIENT_TOLERANCE)
    with torch.no_grad():
        assert_all_close(ours.eval()(images), expected_outputs)
    return gradients


@pytest.mark.usefixtures("like_a_large_input")
@pytest.mark.parametrize("attention", one_and_sweep("auto", "reference", "sdpa"))
@given(
    batch=st.integers(1, 2),
    size=st.tuples(st.integers(1, 140), st.integers(1, 140)),
    window=st.integers(2, 12),
)
@example(batch=1, size=(1, 1), window=7)
@example(batch=2, size=(224, 224), window=7)
@example(batch=1, size=(250, 331), window=12)
def test_outputs_and_gradients_equal_mmdets(attention, batch, size, window):
    models = twins(attention, window_size=window)
    gradients = assert_same_function(*models, torch.randn(batch, 3, *size))
    for name in ("qkv.bias", "relative_position_bias_table"):
        assert gradients[f"stages.0.blocks.0.attn.{name}"].any()


@pytest.mark.parametrize(
    "changes",
    [
        dict(qkv_bias=False),
        dict(qk_scale=0.2),
        dict(patch_norm=False),
        dict(mlp_ratio=2),
        dict(in_channels=1),
        dict(out_indices=(1, 2)),
        dict(patch_size=2, strides=(2, 2, 2, 2)),
        dict(strides=(4, 2, 1, 3)),
        dict(act_cfg=dict(type="ReLU")),
        dict(norm_cfg=dict(type="LN", eps=0.1)),
        dict(with_cp=True),
        dict(use_abs_pos_embed=True, pretrain_img_size=(60, 84)),
        dict(depths=(3,), num_heads=(2,), strides=(4,), out_indices=(0,)),
        dict(
            depths=(1, 2, 1, 2, 1),
            num_heads=(1, 2, 2, 4, 4),
            strides=(4, 2, 2, 2, 2),
            out_indices=(1, 2, 3, 4),
        ),
    ],
    ids=lambda changes: "-".join(changes),
)
def test_each_argument_means_what_it_does_in_mmdet(changes):
    ours, theirs = twins(**changes)
    images = torch.randn(2, changes.get("in_channels", 3), 60, 84)
    if "use_abs_pos_embed" in changes:  # its gradient has another shape in mmdet
        assert_all_close(ours(images), theirs(images))
    else:
        assert_same_function(ours, theirs, images)


@pytest.fixture(scope="module")
def real_tiny():
    ours = SwinBackbone(init_cfg=dict(type="Pretrained", checkpoint=f"hf://{HUB_TINY}"))
    ours.init_weights()
    theirs = transformers.SwinBackbone.from_pretrained(HUB_TINY, out_indices=[1, 2, 3, 4])
    return ours.eval(), theirs.eval()


@pytest.mark.parametrize("size", [(224, 224), (250, 331), (36, 40), (5, 3), (1, 1)])
@torch.no_grad()
@pytest.mark.slow
def test_real_weights_give_what_transformers_gives(real_tiny, size):
    ours, theirs = real_tiny
    images = torch.randn(1, 3, *size)
    assert_all_close(ours(images), theirs(images).feature_maps)
