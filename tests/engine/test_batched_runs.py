"""All that a run does, with `--execution batched`."""

import json
import signal

import pytest
import torch
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch.overrides import TorchFunctionMode

from swin_det.batched.packing import Packer
from swin_det.engine import steps
from swin_det.engine.train import train
from swin_det.errors import InputError, RunError, Stopped
from swin_det.plugin import amp
from tests.detectors import tiny_config
from tests.engine.recording import storage_of, tensors_in
from tests.runs import FROZEN, ON_CPU, assert_same_run, load, signal_at, spoil_images

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_report")]
EMA = {"custom_hooks": [dict(type="EMAHook", momentum=0.3, update_buffers=True)]}
# With every box drawn and no block skipped, chance plays no part.
NO_CHANCE = {
    "model.backbone.drop_path_rate": 0.0,
    "model.train_cfg.rpn.sampler.num": 10**4,
    # At the usual 0.01, so narrow a head's scores tie, and either anchor may become a proposal.
    "model.rpn_head.init_cfg": dict(_delete_=True, type="Normal", layer="Conv2d", std=0.1),
    "model.train_cfg.rcnn.sampler": dict(num=40, pos_fraction=0.5),
}
NO_VALIDATION = dict.fromkeys(("val_cfg", "val_dataloader", "val_evaluator"))


@pytest.fixture
def run(tiny, shapes, tmp_path):
    def run(changes=None, execution="batched", folder="run", config=tiny, **options):
        options = dict(data=shapes, epochs=1, seed=0, work_dir=tmp_path / folder) | options
        train(config, execution=execution, cfg_options=changes, **options)
        return tmp_path / folder

    return run


def lines_with(text, capsys):
    return [line for line in capsys.readouterr().out.splitlines() if text in line]


@pytest.mark.usefixtures("full_precision")
@pytest.mark.parametrize(
    "changes",
    [
        EMA | {"optim_wrapper.clip_grad.max_norm": 0.5, "optim_wrapper.optimizer.eps": 1e-2},
        {
            "optim_wrapper.optimizer": dict(
                _delete_=True, type="SGD", lr=0.02, momentum=0.9, weight_decay=0.1
            ),
            "optim_wrapper.clip_grad": dict(_delete_=True, type="value", clip_value=0.01),
            "model.neck.start_level": 1,  # which leaves weights with no gradient, and no decay
            "model.rpn_head.anchor_generator.strides": [8, 16, 32, 64, 128],
            "model.roi_head.bbox_roi_extractor.featmap_strides": [8, 16, 32],
            "model.roi_head.mask_roi_extractor.featmap_strides": [8, 16],
        },
    ],
    ids=["AdamW and EMA", "SGD"],
)
def test_a_run_ends_with_the_weights_and_the_log_of_mmdets_heads(changes, run):
    options = dict(epochs=2, accumulate=3, amp=False)
    folders = [run(NO_CHANCE | changes, name, name, **options) for name in ("batched", "stock")]
    ours, theirs = map(load, folders)
    for key in ours.keys() & {"state_dict", "ema_state_dict"}:
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=2e-6)
    torch.testing.assert_close(
        ours["history"]["losses"], theirs["history"]["losses"], rtol=1e-4, atol=1e-6
    )
    logs = [next(folder.glob("*/vis_data/scalars.json")).read_text() for folder in folders]
    first_lines = [json.loads(log.splitlines()[0]) for log in logs]
    for line in first_lines:
        del line["time"], line["data_time"]
        line.pop("memory", None)
    assert first_lines[0] == pytest.approx(first_lines[1], rel=1e-4)


@ON_CPU
@pytest.mark.parametrize("workers", [0, 1])
def test_ctrl_c_and_resuming_give_the_unbroken_run(workers, run, monkeypatch):
    options = dict(changes={"train_dataloader.num_workers": workers}, epochs=2, accumulate=2)
    with monkeypatch.context() as patched, pytest.raises(Stopped, match="after step 6"):
        signal_at(patched, "after_train_iter", 4, signal.SIGINT)
        run(**options)
    assert_same_run(run(**options, resume=True), run(**options, folder="unbroken"))


def test_the_workers_pack(run, monkeypatch):
    pack, packed_here = Packer.pack, []
    monkeypatch.setattr(Packer, "pack", lambda *given: packed_here.append(1) or pack(*given))
    by_steps = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=3)
    changes = dict(
        train_cfg=by_steps, train_dataloader=dict(num_workers=1, persistent_workers=True)
    )
    assert load(run(changes | dict(param_scheduler=[]), epochs=None))["meta"]["iter"] == 3
    assert len(packed_here) == 1  # the batch that is tried before the run


class Reads(TorchFunctionMode):
    """Lists the steps at which the host reads a value that came from losses or gradients."""

    def __init__(self):
        super().__init__()
        self.step, self.steps, self.tainted, self.is_paused = 0, set(), {}, False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = tensors_in((args, kwargs))
        if not self.is_paused and any(storage_of(each) in self.tainted for each in given):
            self.taint(result)
            if function.__name__ in ("item", "tolist", "__bool__", "__float__", "__format__"):
                self.steps.add(self.step)
        return result

    def taint(self, values):
        self.tainted |= {storage_of(each): each for each in tensors_in(values)}


@ON_CPU
def test_the_host_reads_values_only_when_they_are_logged(run, monkeypatch):
    reads, add = Reads(), steps.BatchedStep._add_gradients

    def unwatched(step, batch):  # the twins of the kernels read values
        reads.step += 1
        reads.is_paused = True
        values = add(step, batch)
        reads.is_paused = False
        reads.taint([values, step._update.sums])
        return values

    monkeypatch.setattr(steps.BatchedStep, "_add_gradients", unwatched)
    monkeypatch.setattr("swin_det.engine.history._MAX_POINTS", 1)
    repeated = {"train_dataloader.dataset.indices": list(range(8)) * 3}
    with reads:
        run(EMA | NO_VALIDATION | repeated | {"default_hooks.logger.interval": 5})
    assert reads.steps == {5, 10, 12}  # the log's, the guard's and the log's, and the last


def test_one_bad_step_is_skipped(run, tmp_path, monkeypatch, capsys):
    """The hook that spoils it also shows that a change to the batch takes effect."""
    photos = spoil_images(monkeypatch, lambda step: step == 2)
    tiny_config("cascade_mask_rcnn_swin_t").dump(tmp_path / "cascade.py")
    saved = load(run(config=tmp_path / "cascade.py"))
    (warning,) = lines_with("is skipped:", capsys)
    assert "Step 2" in warning and photos[2][0] in warning
    assert all(weight.isfinite().all() for weight in saved["state_dict"].values())
    assert saved["optimizer"]["state"][0]["step"] == 3
    assert saved["state_dict"]["roi_head.bbox_head.0.shared_convs.0.bn.num_batches_tracked"] == 3


def test_a_lasting_nan_stops_the_run_as_soon_as_with_mmdets_heads(run, monkeypatch):
    photos = spoil_images(monkeypatch, lambda step: step > 3)
    with pytest.raises(RunError, match="from step 4 "):
        run(NO_VALIDATION | {"default_hooks.checkpoint.interval": 9}, epochs=9)
    assert max(photos) == 13


def use_loss_scale(monkeypatch, **settings):
    """Have --amp scale the loss as in fp16, with no GPU, and with the layers left in fp32."""

    def set_up(self, **options):
        OptimWrapper.__init__(self, **options)
        self.loss_scaler = torch.amp.GradScaler("cpu", **settings)
        self.cast_dtype, self._scale_update_param = torch.float32, None

    monkeypatch.setattr(amp._ScaledWrapper, "__init__", set_up)
    monkeypatch.setattr(amp, "_Bf16Wrapper", amp._ScaledWrapper)


@ON_CPU
def test_a_loss_scale_changes_no_weight(run, monkeypatch):
    plain = load(run(folder="plain"))
    use_loss_scale(monkeypatch, growth_interval=1)
    scaled = load(run(amp=True))
    assert scaled["optimizer"]["loss_scaler"]["scale"] == 2**20
    torch.testing.assert_close(scaled["state_dict"], plain["state_dict"], rtol=0, atol=0)


@ON_CPU
def test_a_loss_scale_finds_its_level(run, monkeypatch, capsys):
    use_loss_scale(monkeypatch, init_scale=2.0**127)
    changes = {
        "optim_wrapper.optimizer.type": "MuonAdamW",
        "model.rpn_head.loss_cls.loss_weight": 99,
    }
    saved = load(run(NO_VALIDATION | changes, amp=True, epochs=4))
    skipped, state = len(lines_with("overflowed in fp16", capsys)), saved["optimizer"]
    assert 0 < skipped < 16 and state["loss_scaler"]["scale"] == 2.0 ** (127 - skipped)
    assert state["state"][0]["step"] == 16 - skipped
    assert all(weight.isfinite().all() for weight in saved["state_dict"].values())


@OPTIM_WRAPPERS.register_module(force=True)
class OwnWrapper(OptimWrapper):
    pass


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"model.roi_head.bbox_head.loss_bbox.type": "BalancedL1Loss"}, "BalancedL1Loss"),
        ({"optim_wrapper.type": "OwnWrapper"}, "optim_wrapper (OwnWrapper)"),
        ({"train_dataloader.dataset.pipeline.1.poly2mask": False}, "poly2mask=False"),
    ],
)
def test_what_it_does_not_implement_runs_mmdets_heads(changes, part, run, capsys):
    folder = run(changes, amp=False)
    (line,) = lines_with("Execution:", capsys)
    assert "mmdet's heads" in line and part in line
    if not torch.cuda.is_available():
        assert_same_run(folder, run(changes, "stock", "stock"))


def test_mixed_precision_gives_nearly_the_same_losses(run):
    """With one proposal, the heads see mostly the labelled boxes, which rounding cannot reorder."""
    changes = NO_CHANCE | FROZEN | {"model.train_cfg.rpn_proposal.max_per_img": 1}
    narrow, wide = (
        load(run(changes, amp=amp, folder=str(amp)))["history"]["losses"] for amp in (True, False)
    )
    assert narrow != wide
    torch.testing.assert_close(narrow, wide, rtol=0.02, atol=0.002)


def test_graphs_need_a_gpu(run):
    with pytest.raises(InputError, match="graphed needs a CUDA GPU"):
        run(execution="graphed", device="cpu")
    with pytest.raises(InputError, match="--execution takes auto, stock"):
        run(execution="fast")
