"""Swin V2 against torchvision, timm and transformers, in each one's layout."""

import re
from copy import deepcopy

import pytest
import timm
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models import swin_transformer

from swin_det import InputError, SwinBackbone, SwinV2Backbone
from swin_det.commands.convert import convert
from swin_det.config.loading import load_config
from swin_det.export.checks import CHECKED_SIZES, check_backbone
from swin_det.export.tracing import backbone_to_onnx
from swin_det.inference.torch_predictor.saved_model import SavedModel
from tests.detectors import build_detector
from tests.helpers import (
    GRADIENT_TOLERANCE,
    NARROW,
    assert_all_close,
    outputs_and_gradients,
    randomized,
    weighted_sum,
)
from tests.peer_models import DEPTHS, HEADS, WIDTH, prefixed

from mmcv.cnn.bricks.transformer import PatchMerging


def sharpened(model):
    """With logit scales from 3 to 20. At the cap of 100, fp32's rounding moves anyone's gradients
    by over 1e-3, so that is tested in fp64."""
    for name, weight in randomized(model).named_parameters():
        if name.endswith("logit_scale"):
            weight.data.uniform_(1, 3)
    return model.eval()


def torchvision_v2(window=(4, 4)):
    parts = dict(
        block=swin_transformer.SwinTransformerBlockV2,
        downsample_layer=swin_transformer.PatchMergingV2,
        stochastic_depth_prob=0,
    )
    return sharpened(
        swin_transformer.SwinTransformer([4, 4], WIDTH, DEPTHS, HEADS, list(window), **parts)
    )


def torchvision_maps(model, images):
    maps = images
    return [normed(maps := model.features[2 * n : 2 * n + 2](maps)) for n in range(4)]


def timm_v2(window=4, **options):
    sizes = dict(embed_dim=WIDTH, depths=DEPTHS, num_heads=HEADS, img_size=64 * window)
    return sharpened(timm.models.SwinTransformerV2(window_size=window, **sizes, **options))


def timm_maps(model, images):
    maps = model.forward_intermediates(images, intermediates_only=True)
    return [normed(each.permute(0, 2, 3, 1)) for each in maps]


def normed(maps):
    """[B, H, W, C] through a new output norm, which classifiers lack, to NCHW."""
    return torch.layer_norm(maps, maps.shape[3:]).permute(0, 3, 1, 2)


def loaded(weights, **options):
    model = SwinV2Backbone(**NARROW | dict(window_size=4) | options)
    model.load_state_dict(weights)
    return model.eval()


@pytest.mark.parametrize("attention", ["auto", "reference"])
@pytest.mark.parametrize("is_capped", [False, True])
@settings(max_examples=3)
@given(
    window=st.tuples(st.integers(2, 4), st.integers(2, 4)), more=st.tuples(*[st.integers(1, 9)] * 2)
)
def test_outputs_and_gradients_are_torchvisions(
    attention, is_capped, window, more, like_a_large_input
):
    """It is an oracle where every map is larger than the window, and 4 divides the image."""
    theirs = torchvision_v2(window)
    dtype = torch.float64 if is_capped else torch.float32
    for block in theirs.to(dtype).features[3] if is_capped else ():
        block.attn.logit_scale.data[0] = 4.7
    ours = loaded(theirs.state_dict(), window_size=window, attention=attention).to(dtype)
    images = torch.randn(2, 3, *(32 * side + 4 * n for side, n in zip(window, more, strict=True)))
    outputs, gradients = outputs_and_gradients(ours, images := images.to(dtype))
    expected = torchvision_maps(theirs, images.requires_grad_())
    weighted_sum(expected).backward()
    assert_all_close(outputs, expected)

    their_gradients = {k: p.grad for k, p in theirs.named_parameters() if p.grad is not None}
    ours.convert_in_place(their_gradients, "")
    gradients = {k: v for k, v in gradients.items() if not k.startswith("norm")}
    assert_all_close(gradients, their_gradients | {"images": images.grad}, GRADIENT_TOLERANCE)


def as_official(weights):
    def rename(name):
        name = re.sub(r"layers\.(\d)(?=\.downsample)", lambda m: f"layers.{int(m[1]) - 1}", name)
        return name.replace("head.fc.", "head.")

    return {rename(name): value for name, value in weights.items()}


def as_simmim(weights):
    """Microsoft's SimMIM wraps the Swin, and has an older name for its bias MLP."""
    swin = {k.replace("cpb_mlp", "rpe_mlp"): v for k, v in as_official(weights).items()}
    swin = {name: value for name, value in swin.items() if not name.startswith("head")}
    return prefixed(swin | dict(mask_token=torch.zeros(1, 1, WIDTH)), "encoder.") | {
        "decoder.0.weight": torch.zeros(3072, 8 * WIDTH, 1, 1)
    }


def as_mmpretrain(weights):
    """A merge opens the next stage, as in timm, and reads its cells in the order of mmcv's."""
    names = {"layers.": "stages.", ".attn.": ".attn.w_msa.", "embed.proj.": "embed.projection."}
    names |= {".mlp.fc1.": ".ffn.layers.0.0.", ".mlp.fc2.": ".ffn.layers.1."}
    result = {}
    for name, value in weights.items():
        if name.endswith("reduction.weight"):
            width = value.shape[1] // 4
            cell = torch.arange(4.0 * width).view(2, 2, width).permute(2, 1, 0)  # official places
            value = value[:, PatchMerging(width, 1).sampler(cell[None]).flatten().long()]
        for old, new in names.items():
            name = name.replace(old, new)
        result[
            name if name.startswith("head") else "backbone." + re.sub("^norm", "norm3", name)
        ] = value
    return result


@pytest.mark.parametrize("layout", [dict, as_official, as_simmim, as_mmpretrain])
@pytest.mark.parametrize("window", [4, 6])
@torch.no_grad()
def test_timms_outputs_from_each_layout_at_any_window(layout, window, tmp_path):
    weights, sizes = timm_v2(4).state_dict(), dict(pretrained_window_sizes=(4, 4, 4, 2))
    theirs = timm_v2(window, **sizes)
    theirs.load_state_dict(weights)
    torch.save(dict(model=layout(weights)), tmp_path / "v2.pth")
    ours = SwinV2Backbone(**NARROW, **sizes, window_size=window, pretrained=tmp_path / "v2.pth")
    ours.init_weights()
    if layout is as_mmpretrain:
        assert (ours.norm3.weight == 1).all()  # a classifier's last norm stays out
    images = torch.randn(1, 3, 64 * window, 64 * window)
    assert_all_close(ours.eval()(images), timm_maps(theirs, images))


@torch.no_grad()
def test_transformers_layout():
    sizes = dict(embed_dim=WIDTH, depths=DEPTHS, num_heads=HEADS, window_size=4, image_size=256)
    theirs = randomized(
        transformers.Swinv2ForImageClassification(transformers.Swinv2Config(**sizes))
    )
    images = torch.randn(1, 3, 256, 256)
    ours = loaded(theirs.state_dict())
    last = ours._last_stage_output(images)
    expected = theirs.eval().swinv2(images).last_hidden_state
    assert_all_close([theirs.swinv2.layernorm(last).flatten(1, 2)], [expected])


@pytest.mark.parametrize("to", ["official", "mmdet", "swin-det"])
def test_converting_and_back_changes_nothing(to, tmp_path):
    ours = sharpened(SwinV2Backbone(**NARROW))
    torch.save(prefixed(ours.state_dict(), "backbone."), tmp_path / "a.pth")
    convert(tmp_path / "a.pth", tmp_path / "b.pth", to)
    again = SwinV2Backbone(**NARROW, pretrained=tmp_path / "b.pth")
    again.init_weights()
    assert_all_close(again.state_dict(), ours.state_dict(), 0)


def test_a_file_that_records_another_window_is_refused(tmp_path):
    torch.save(weights := torchvision_v2((4, 4)).state_dict(), file := tmp_path / "v2.pth")
    SwinV2Backbone(**NARROW, pretrained=file, pretrained_window_sizes=[4] * 4).init_weights()
    model = SwinV2Backbone(**NARROW, pretrained=file)
    for load in (model.init_weights, lambda: model.load_state_dict(weights)):
        with pytest.raises(InputError, match=r"Set pretrained_window_sizes=\[4, 4, 4, 4\]"):
            load()


@pytest.mark.parametrize("kinds", [(SwinBackbone, SwinV2Backbone), (SwinV2Backbone, SwinBackbone)])
def test_the_other_versions_weights_name_its_class(kinds, tmp_path):
    saved, loading = kinds
    torch.save(weights := saved(**NARROW).state_dict(), tmp_path / "other.pth")
    with pytest.raises(InputError, match=f"needs {saved.__name__}"):
        loading(**NARROW, pretrained=tmp_path / "other.pth").init_weights()
    with pytest.raises(InputError, match=f"needs {saved.__name__}"):
        loading(**NARROW).load_state_dict(weights, strict=False)


@pytest.mark.parametrize(
    "options",
    [{}, dict(with_cp=True), dict(qkv_bias=False, relative_bias=False), dict(frozen_stages=2)],
)
@pytest.mark.parametrize("size", [(1, 1), (37, 70)])
def test_the_fast_path_is_the_plain_one_at_any_size(options, size, like_a_large_input):
    plain = sharpened(SwinV2Backbone(**NARROW, **options, attention="reference")).double()
    fast = loaded(plain.state_dict(), **options, window_size=8).double().train()
    images = torch.randn(2, 3, *size).double()
    (outputs, gradients), expected = (outputs_and_gradients(m, images) for m in (fast, plain))
    assert [o.shape[2:] for o in outputs] == [
        tuple(-(-side // stride) for side in size) for stride in (4, 8, 16, 32)
    ]
    assert_all_close(outputs, expected[0])
    assert_all_close(gradients, expected[1], GRADIENT_TOLERANCE)
    assert ("stages.1.blocks.0.attn.logit_scale" in gradients) == ("frozen_stages" not in options)


@pytest.mark.parametrize("path", ["auto", "reference", "hooked"])
@pytest.mark.parametrize("autocast", [False, True])
def test_fp16_stays_finite_on_padded_maps(path, autocast):
    model = SwinV2Backbone(**NARROW, attention=path.replace("hooked", "auto"))
    full, images = deepcopy(model).eval(), torch.randn(1, 3, 37, 45)
    for name, layer in model.eval().named_modules():
        if path == "hooked" and name.endswith("qkv"):  # which then sees the padding's zeros
            layer.register_forward_hook(lambda *_: None)
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        outputs = model(images) if autocast else model.half()(images.half())
    (weighted_sum(outputs) / 100).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert_all_close(outputs, full(images), 0.1)


@pytest.mark.slow
def test_the_lean_path_holds_less_than_torchvision():
    def held(run):
        storages = {}

        def note(tensor):
            base = tensor if tensor._base is None else tensor._base
            if not isinstance(base, torch.nn.Parameter):
                storages[base.data_ptr()] = base.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = run(torch.randn(1, 3, 256, 256))
        assert outputs
        return sum(storages.values())

    theirs = swin_transformer.swin_v2_t()
    assert held(SwinV2Backbone()) < 0.6 * held(lambda images: torchvision_maps(theirs, images))


@pytest.mark.slow
def test_it_exports_with_free_sizes():
    holder = torch.nn.Module()
    holder.backbone = randomized(SwinV2Backbone(**NARROW | dict(depths=(2, 1, 1, 1)))).eval()
    graph = backbone_to_onnx(holder.backbone)
    assert "within" in check_backbone(SavedModel(holder, None), graph, list(CHECKED_SIZES))


@pytest.mark.parametrize(
    "options",
    [dict(qk_scale=0.1), dict(pretrained_window_sizes=(8, 8)), dict(pretrained_window_sizes=8)],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        SwinV2Backbone(**NARROW, **options)


@pytest.mark.parametrize("name", ["mask_rcnn_swinv2_t", "cascade_mask_rcnn_swinv2_t"])
def test_the_shipped_configs(name):
    cfg = load_config(name)
    with torch.device("meta"):
        backbone = build_detector(cfg.model).backbone
    assert type(backbone) is SwinV2Backbone and "swinv2-tiny" in backbone.init_cfg["checkpoint"]
    assert {"norm", "cpb_mlp", "logit_scale"} <= cfg.optim_wrapper.paramwise_cfg.custom_keys.keys()
