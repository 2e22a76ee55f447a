import inspect

import pytest
import torch

from swin_det import SwinBackbone
from tests.helpers import NARROW

from mmdet.models.backbones import SwinTransformer
from mmdet.registry import MODELS


def test_registered_beside_mmdets_class():
    assert MODELS.get("SwinBackbone") is SwinBackbone
    assert MODELS.get("SwinTransformer") is SwinTransformer


def test_takes_mmdets_arguments_in_order():
    ours, theirs = (list(inspect.signature(c).parameters) for c in (SwinBackbone, SwinTransformer))
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    ("arch", "mmdet_arguments"),
    [
        ("tiny", {}),
        ("small", dict(depths=(2, 2, 18, 2))),
        ("base", dict(embed_dims=128, depths=(2, 2, 18, 2), num_heads=(4, 8, 16, 32))),
        ("large", dict(embed_dims=192, depths=(2, 2, 18, 2), num_heads=(6, 12, 24, 48))),
    ],
)
@pytest.mark.slow
def test_sizes(arch, mmdet_arguments):
    with torch.device("meta"):
        ours = SwinBackbone(arch=arch)
    theirs = SwinTransformer(**mmdet_arguments)
    assert sorted(p.numel() for p in ours.parameters()) == sorted(
        p.numel() for p in theirs.parameters()
    )


def test_saved_names_are_the_documented_ones():
    model = SwinBackbone(embed_dims=8, depths=(1, 1), num_heads=(1, 1), use_abs_pos_embed=True)
    in_block = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
    layers = ["patch_embed.proj", "patch_embed.norm", "stages.0.downsample.norm", "norm0", "norm1"]
    layers += [f"stages.{stage}.blocks.0.{layer}" for stage in (0, 1) for layer in in_block]
    assert set(model.state_dict()) == {
        "absolute_pos_embed",
        "stages.0.downsample.reduction.weight",
        *(f"stages.{stage}.blocks.0.attn.relative_position_bias_table" for stage in (0, 1)),
        *(f"{layer}.{part}" for layer in layers for part in ("weight", "bias")),
    }


@pytest.mark.parametrize(
    "changes",
    [dict(mlp_ratio=4.0), dict(window_size=(7, 5)), dict(use_abs_pos_embed=True)],
    ids=str,
)
def test_runs_where_mmdet_fails(changes):
    model = SwinBackbone(embed_dims=8, depths=(2,), num_heads=(1,), **changes)
    assert model(torch.zeros(1, 3, 96, 160))[0].shape == (1, 8, 24, 40)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_heads", (5, 6, 12, 24)),
        ("num_heads", (3, 6)),
        ("out_indices", (0, 4)),
        ("out_indices", (-1,)),
        ("out_indices", ()),
        ("out_indices", (1, 1)),
        ("arch", "huge"),
        ("attention", "flash"),
        ("embed_dims", 0),
        ("depths", (2, 0, 2, 2)),
        ("window_size", 0),
        ("window_size", (7, 7, 7)),
        ("window_size", 7.5),
        ("patch_size", 0),
        ("strides", (4, 2)),
        ("mlp_ratio", -1),
        ("qk_scale", "auto"),
        ("drop_path_rate", 1.5),
        ("attn_drop_rate", float("nan")),
        ("frozen_stages", 5),
        ("with_cp", "no"),
        ("norm_cfg", dict(type="BN")),
        ("act_cfg", dict(type="Nothing")),
        ("init_cfg", dict(type="Kaiming")),
        ("init_cfg", dict(type="Pretrained")),
        ("pretrained", True),
        ("position_embedding", "rotary"),
        ("shift_windows", None),
    ],
)
def test_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=name), torch.device("meta"):
        SwinBackbone(**{name: value})


def test_official_names():
    official = SwinBackbone(in_chans=1, embed_dim=24, ape=True, use_checkpoint=True).spec
    assert (official.in_channels, official.embed_dims) == (1, 24)
    assert (official.position_embedding, official.with_cp) == ("learned", True)
    with pytest.raises(ValueError, match="embed_dims=48 and embed_dim=24"):
        SwinBackbone(embed_dims=48, embed_dim=24)


@pytest.mark.parametrize("frozen_stages", [-1, 4])
def test_pruning_leaves_out_only_what_never_runs(frozen_stages):
    options = NARROW | dict(out_indices=(0, 2), drop_path_rate=0.5, frozen_stages=frozen_stages)
    whole, pruned = (SwinBackbone(**options, prune_unused_stages=each) for each in (False, True))
    pruned.load_state_dict(whole.state_dict())
    gone = whole.state_dict().keys() - pruned.state_dict().keys()
    assert {name[:10] for name in gone} == {"stages.2.d", "stages.3.b"}
    images, outputs = torch.randn(4, 3, 40, 40), []
    for model in (whole, pruned):  # in training, where stochastic depth must be as it was
        torch.manual_seed(0)
        outputs.append(model(images))
    torch.testing.assert_close(*outputs, rtol=0, atol=0)
