"""The backbone as researchers use it: subclassed, adapted, thawed, sharded and looked into."""

import numpy as np
import pytest
import torch
from mmengine.hooks import Hook
from mmengine.optim import build_optim_wrapper
from PIL import Image
from torch import nn

from swin_det import (
    Detector,
    InputError,
    SwinBackbone,
    SwinBlock,
    SwinV2Backbone,
    WindowAttention,
    train,
)
from swin_det.cli.main import main
from swin_det.export.exportable import require_stock_structure
from swin_det.export.writing import export
from tests.helpers import assert_all_close, assert_close, randomized
from tests.oracles import twins
from tests.runs import load

from mmdet.registry import HOOKS, MODELS

NARROW = dict(embed_dims=8, depths=(2, 2), num_heads=(2, 4), window_size=4, drop_path_rate=0)


class Adapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.inner = layer
        self.down, self.up = nn.Linear(layer.in_features, 2), nn.Linear(2, layer.out_features)
        nn.init.zeros_(self.up.weight), nn.init.zeros_(self.up.bias)

    def forward(self, tokens):
        return self.inner(tokens) + self.up(self.down(tokens))


class AdaptedAttention(WindowAttention):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.qkv = Adapter(self.qkv)
        self.ffn = nn.ParameterDict(dict(projection=nn.Parameter(torch.ones(1))))  # mmdet's names


class AdaptedBlock(SwinBlock):
    attention_class = AdaptedAttention


@MODELS.register_module()
class AdaptedSwin(SwinBackbone):
    block_class = AdaptedBlock

    def __init__(self, **options):
        super().__init__(**options)
        self.mask_token = nn.Parameter(torch.zeros(3))


def with_peft(**options):
    from peft import LoraConfig, inject_adapter_in_model

    targets = ["qkv", "proj", "fc1", "reduction"]
    return inject_adapter_in_model(LoraConfig(r=2, target_modules=targets), SwinBackbone(**options))


def with_parametrisation(**options):
    model = SwinBackbone(**options)
    nn.utils.parametrize.register_parametrization(
        model.stages[0].blocks[0].mlp.fc1, "weight", nn.Identity()
    )
    return model


@pytest.mark.parametrize("variant", [AdaptedSwin, with_peft, with_parametrisation])
def test_a_variant_starts_as_the_stock_model(variant, tmp_path):
    stock, images = randomized(SwinBackbone(**NARROW)).eval(), torch.randn(1, 3, 30, 41)
    torch.save(stock.state_dict(), file := tmp_path / "stock.pth")
    (model := variant(**NARROW, pretrained=file)).init_weights()
    assert_all_close(model.eval()(images), stock(images))

    torch.save(randomized(model, 1).state_dict(), own := tmp_path / "own.pth")
    (again := variant(**NARROW, pretrained=own)).init_weights()
    torch.testing.assert_close(again.state_dict(), model.state_dict())
    variant(**NARROW).load_state_dict(model.state_dict())

    for other in (dict(embed_dims=16), dict(depths=(2, 3)), dict(depths=(2, 1))):
        with pytest.raises(InputError, match="does not fit this Swin"):
            variant(**NARROW | other, pretrained=file).init_weights()
    with pytest.raises(InputError, match="does not fit this Swin"):  # it would lose the adapters
        SwinBackbone(**NARROW, pretrained=own).init_weights()


def test_a_variant_trains_from_a_detector_and_from_itself(
    trained, shapes, tmp_path, without_report
):
    options = {"model.backbone.type": "AdaptedSwin", "optim_wrapper.optimizer.lr": 0.0}
    start = trained[0] / "best.pth"
    for name in ("first", "second"):
        scores = train(
            "demo",
            data=shapes,
            start_from=start,
            epochs=1,
            work_dir=tmp_path / name,
            cfg_options=options,
        )
        start = tmp_path / name / "best.pth"
        assert scores["coco/bbox_mAP"] > 0.1
    weights = [load(tmp_path / name)["state_dict"] for name in ("first", "second")]
    torch.testing.assert_close(*weights)


def test_adapters_export_and_changed_code_is_refused_by_name(tmp_path):
    (config := tmp_path / "config.py").write_text(
        f"_base_ = 'swin_det::demo.py'\nmodel = dict(backbone=dict(type='AdaptedSwin', **{NARROW}))"
    )
    assert "Wrote the backbone" in export(config, tmp_path / "backbone.onnx")

    class Skipping(SwinBlock):
        def forward(self, maps):
            return maps

    class Scaled(SwinBackbone):
        def forward(self, images):
            return super().forward(2 * images)

    for kind, name in (
        (type("S", (SwinBackbone,), dict(block_class=Skipping)), "Skipping"),
        (Scaled, "Scaled"),
    ):
        with pytest.raises(InputError, match=f"{name}.* cannot be exported"):
            require_stock_structure(kind(**NARROW))


def window_weights_as_map(weights, size, window, shift, row, column):
    """From each window's softmax [B·windows, heads, N, N] to one token's [B, heads, H, W]."""
    padded = [-(-side // window) * window for side in size]
    places = torch.arange(padded[0] * padded[1]).view(padded).roll((-shift, -shift), (0, 1))
    places = (
        places.view(-1, window, padded[1] // window, window).transpose(1, 2).reshape(-1, window**2)
    )
    ((number, slot),) = (places == row * padded[1] + column).nonzero().tolist()
    own = weights.unflatten(0, (-1, len(places)))[:, number, :, slot]
    maps = own.new_zeros(*own.shape[:2], padded[0] * padded[1]).index_copy(2, places[number], own)
    return maps.unflatten(2, padded)[..., : size[0], : size[1]]


@pytest.mark.parametrize("attention", ["auto", "reference"])
@pytest.mark.parametrize(("stage", "block"), [(0, 0), (0, 1), (1, 1), (3, 1)])
@pytest.mark.parametrize("at", [(0, 0), (69, 44), (33, 20)])
def test_attention_maps_are_the_softmax_of_mmdets_class(at, stage, block, attention):
    (ours, theirs), images, seen = twins(attention), torch.randn(2, 3, 45, 70), []
    layer = theirs.stages[stage].blocks[block].attn
    layer.w_msa.softmax.register_forward_hook(lambda _, __, weights: seen.append(weights))
    size, stride = theirs(images)[stage].shape[2:], 4 * 2**stage
    place = at[1] // stride, at[0] // stride
    expected = window_weights_as_map(seen[0], size, layer.window_size, layer.shift_size, *place)
    with torch.inference_mode():
        assert_close(ours.train().attention_maps(images, stage, block, at=at), expected)
    assert ours.training and not ours.stages[stage].blocks[block]._forward_pre_hooks


def test_attention_maps_of_v2_are_its_plain_softmax(monkeypatch):
    fast = randomized(SwinV2Backbone(**NARROW)).eval()
    plain, images, seen = (
        SwinV2Backbone(**NARROW, attention="reference").eval(),
        torch.randn(1, 3, 45, 70),
        [],
    )
    plain.load_state_dict(fast.state_dict())
    with monkeypatch.context() as patch:  # the reference passes its softmax to dropout
        patch.setattr("torch.nn.functional.dropout", lambda x, *_, **__: seen.append(x) or x)
        plain(images)
    weights = [each for each in seen if each.ndim == 5][1].flatten(0, 1)
    expected = window_weights_as_map(weights, (12, 18), 4, 2, 11, 17)
    assert_close(fast.attention_maps(images, 0, 1, at=(69, 44)), expected)
    with pytest.raises(InputError, match="outside the 70x45 image"):
        fast.attention_maps(images, 0, 1, at=(44, 69))


def test_info_draws_over_a_photo_and_the_model_is_at_hand(trained, shapes, tmp_path):
    best, photo = trained[0] / "best.pth", shapes / "val/0001.png"
    flags = ["info", str(best), "--plots", str(tmp_path), "--image", str(photo), "--at"]
    pictures = []
    for x in ("20", "100"):
        assert main([*flags, x, "30"]) == 0
        pictures.append(
            [np.asarray(Image.open(tmp_path / f"{n}.png")) for n in ("features", "attention")]
        )
    assert list(map(np.array_equal, *pictures)) == [True, False]
    assert main([*flags, "999", "30"]) == 2

    (detector := Detector.load(best)).predict(photo)
    detector.model.backbone.stages[1].register_forward_hook(lambda _, __, out: pictures.append(out))
    detector.predict(photo)
    assert pictures[-1].shape == (1, 16, 16, 64)


def test_frozen_stages_can_be_set():
    model = SwinBackbone(**NARROW, frozen_stages=2, use_abs_pos_embed=True).train()
    for count in (-1, 1, 0):
        model.frozen_stages = count
        built = SwinBackbone(**NARROW, frozen_stages=count, use_abs_pos_embed=True).train()
        assert model.frozen_stages == count
        assert [w.requires_grad for w in model.parameters()] == [
            w.requires_grad for w in built.parameters()
        ]
        assert [m.training for m in model.modules()] == [m.training for m in built.modules()]


@HOOKS.register_module()
class Thaw(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            Thaw.before = runner.model.backbone.patch_embed.proj.weight.detach().clone()
            runner.model.backbone.frozen_stages = -1


@pytest.mark.parametrize("execution", ["stock", "batched"])
def test_stages_that_a_hook_thaws_are_trained(execution, tiny, shapes, tmp_path, without_report):
    options = {"model.backbone.frozen_stages": 2, "custom_hooks": [dict(type="Thaw")]}
    train(tiny, data=shapes, epochs=2, execution=execution, work_dir=tmp_path, cfg_options=options)
    assert not load(tmp_path)["state_dict"]["backbone.patch_embed.proj.weight"].equal(Thaw.before)


@pytest.mark.skipif(
    not hasattr(torch.cpu.Stream, "record_event"), reason="this torch's FSDP does not run on a CPU"
)
def test_fsdp_by_stage(tmp_path):
    from torch.distributed.fsdp import fully_shard

    model, images = randomized(SwinBackbone(**NARROW)), torch.randn(1, 3, 30, 41)
    expected = model(images)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        for module in (*model.stages, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        assert_all_close(outputs := model(images), expected)
        outputs[-1].square().sum().backward()
        assert model.stages[0].downsample.reduction.weight.grad.full_tensor().any()
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_built_on_the_meta_device_is_whole(assign):
    stock, images = (
        randomized(SwinBackbone(**NARROW, relative_bias=False)),
        torch.randn(1, 3, 30, 41),
    )
    with torch.device("meta"):
        model = SwinBackbone(**NARROW, relative_bias=False)
    assert not list(model.buffers())
    (model if assign else model.to_empty(device="cpu")).load_state_dict(
        stock.state_dict(), assign=assign
    )
    assert_all_close(model(images), stock(images))


def test_rates_fall_with_depth():
    model = nn.ModuleDict(dict(backbone=SwinBackbone(**NARROW), head=nn.Linear(1, 1)))
    rules = dict(decay_rate=0.5, custom_keys=dict(relative_position=dict(decay_mult=0, lr_mult=4)))
    optimizer = dict(type="AdamW", lr=1, weight_decay=0.1)
    wrapper = build_optim_wrapper(
        model,
        dict(
            _scope_="mmdet", optimizer=optimizer, constructor="SwinLayerDecay", paramwise_cfg=rules
        ),
    )
    groups = {w: group for group in wrapper.optimizer.param_groups for w in group["params"]}
    expected = {
        "backbone.patch_embed.proj.weight": 1 / 32,
        "backbone.stages.0.blocks.0.mlp.fc1.weight": 1 / 16,
        "backbone.stages.0.downsample.reduction.weight": 1 / 8,
        "backbone.stages.1.blocks.1.attn.qkv.bias": 1 / 2,
        "backbone.stages.1.blocks.1.attn.relative_position_bias_table": 2,
        "backbone.norm0.weight": 1,
        "head.weight": 1,
    }
    assert {name: groups[model.get_parameter(name)]["lr"] for name in expected} == expected
    assert model.backbone.get_layer_depth("head.weight", "backbone.") == (5, 6)
