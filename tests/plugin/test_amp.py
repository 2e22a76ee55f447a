import pytest
import torch
from mmengine.optim import build_optim_wrapper

from swin_det.config.loading import load_config
from swin_det.ops import reference, sdpa
from swin_det.plugin import amp
from swin_det.plugin.amp import fp32_predictions
from tests.detectors import build_detector, labelled_batch
from tests.helpers import DEVICE, NARROW, assert_close, outputs_and_gradients
from tests.oracles import twins


def test_layers_run_in_16_bits_while_boxes_and_losses_stay_in_32():
    cfg = load_config("demo")
    cfg.optim_wrapper.type = "MixedPrecisionOptimWrapper"
    model, seen = build_detector(cfg.model).to(DEVICE), {}
    watched = dict(
        layer=(model.neck.fpn_convs[0], 0),
        rois=(model.roi_head.bbox_roi_extractor, 1),
        box_loss=(model.rpn_head.loss_bbox, 0),
        class_loss=(model.roi_head.bbox_head.loss_cls, 0),
        mask_loss=(model.roi_head.mask_head.loss_mask, 0),
    )
    for name, (module, position) in watched.items():
        module.register_forward_pre_hook(
            lambda _, inputs, name=name, at=position: seen.update({name: inputs[at].itemsize * 8})
        )
    losses = model.train_step(labelled_batch(), build_optim_wrapper(model, cfg.optim_wrapper))
    assert seen == dict(layer=16, rois=32, box_loss=32, class_loss=32, mask_loss=32)
    assert losses["loss"].dtype == torch.float32 and losses["loss"].isfinite()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("attention", ["reference", "sdpa"])
def test_large_activations_stay_finite_where_mmdets_do(attention, dtype):
    """Queries and keys grow until mmdet's own products overflow."""

    def is_finite(model):
        with torch.autocast("cpu", dtype):
            outputs, gradients = outputs_and_gradients(model.train(), images)
            with torch.no_grad():
                outputs = (*outputs, *model.eval()(images))
        return all(tensor.isfinite().all() for tensor in (*outputs, *gradients.values()))

    images, verdicts = torch.randn(1, 3, 30, 40) * 100, []
    for factor in (10, 40, 55, 70, 85, 300):
        ours, theirs = twins(
            attention, embed_dims=32, depths=(2,), num_heads=(1,), strides=(4,), out_indices=(0,)
        )
        for name, parameter in theirs.named_parameters():
            if "qkv" in name:
                parameter.data[:64] *= factor
        ours.load_state_dict(theirs.state_dict())
        theirs.train = lambda mode=True, model=theirs: model  # mmdet's returns None
        verdicts.append(is_finite(theirs))
        assert is_finite(ours) or not verdicts[-1], factor
    assert verdicts[0] and verdicts[-1] == (dtype is torch.bfloat16)


def test_dinos_matcher_gets_the_encoders_logits_in_32_bits(monkeypatch):
    cfg, seen = load_config("dino_swin_t"), set()
    cfg.model.backbone.update(NARROW, init_cfg=None)
    cfg.model.update(num_queries=10)
    cfg.model.neck.in_channels = [16, 32, 64]
    cfg.model.encoder.num_layers = cfg.model.decoder.num_layers = 1
    model = build_detector(cfg.model)
    model.init_weights()  # mmdet leaves `level_embed` as whatever its memory held
    assign = model.bbox_head.assigner.assign

    def watch(pred_instances, **others):
        seen.update({pred_instances.scores.dtype, pred_instances.bboxes.dtype})
        return assign(pred_instances, **others)

    monkeypatch.setattr(model.bbox_head.assigner, "assign", watch)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), fp32_predictions(model):
        model(**model.data_preprocessor(labelled_batch(), True), mode="loss")
    assert seen == {torch.float32}


def test_the_reference_does_not_overflow_where_the_default_does_not():
    qkv, table = (torch.randn(1, 7, 7, 96) * 200).half(), torch.zeros(169, 1).half()
    with torch.no_grad():
        plain, fast = (
            m.window_attention(qkv, None, table, (7, 7), (0, 0), 1.0, 0.0)
            for m in (reference, sdpa)
        )
    assert_close(plain, fast, 1e-3)


@pytest.mark.parametrize(
    ("has_bf16", "options", "dtype"),
    [
        (True, {}, torch.bfloat16),
        (False, {}, torch.float16),
        (True, dict(dtype="float16"), torch.float16),
    ],
)
def test_a_gpu_takes_bf16_where_it_has_it(has_bf16, options, dtype, monkeypatch):
    monkeypatch.setattr(amp, "get_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    monkeypatch.setattr(
        "mmengine.optim.optimizer.amp_optimizer_wrapper.is_cuda_available", lambda: True
    )
    wrapper = amp.build_wrapper(optimizer=torch.optim.SGD([torch.ones(1)]), **options)
    assert amp.autocast_dtype(wrapper) == dtype
    assert hasattr(wrapper, "loss_scaler") == (dtype == torch.float16)
