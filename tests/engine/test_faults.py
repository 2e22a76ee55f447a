"""A fault in a run is named, and costs no checkpoint."""

import resource
import shutil
from pathlib import Path

import pytest
import torch
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS

from swin_det.cli.main import main
from swin_det.engine.console import ProgressHook
from swin_det.engine.train import train
from swin_det.errors import RunError
from swin_det.weights.checkpoint import write_checkpoint
from tests.detectors import tiny_config
from tests.runs import spoil_images

pytestmark = [pytest.mark.usefixtures("without_report"), pytest.mark.slow]


def last(folder):
    return torch.load(folder / "last.pth", weights_only=True)


def test_one_bad_step_is_skipped(shapes, tmp_path, monkeypatch, capsys):
    photos = spoil_images(monkeypatch, lambda step: step == 2)
    cfg = tiny_config()
    cfg.model.neck.norm_cfg = dict(type="BN")
    cfg.dump(tmp_path / "tiny.py")
    train(tmp_path / "tiny.py", data=shapes, epochs=1, work_dir=tmp_path)
    (warning,) = (line for line in capsys.readouterr().out.splitlines() if "is skipped:" in line)
    assert "Step 2" in warning and photos[2][0] in warning
    assert all(weight.isfinite().all() for weight in last(tmp_path)["state_dict"].values())
    assert last(tmp_path)["optimizer"]["state"][0]["step"] == 3


def test_a_lasting_nan_stops_the_run(tiny, shapes, tmp_path, monkeypatch):
    photos = spoil_images(monkeypatch, lambda step: step > 5)
    with pytest.raises(RunError, match="from step 6") as raised:
        train(tiny, data=shapes, epochs=5, work_dir=tmp_path)
    assert all(path in str(raised.value) for path in photos[6])
    assert max(photos) == 15
    assert all(weight.isfinite().all() for weight in last(tmp_path)["state_dict"].values())


def test_a_run_whose_every_accumulation_is_spoilt_stops(tiny, shapes, tmp_path, monkeypatch):
    spoil_images(monkeypatch, lambda step: step % 4 == 1)
    with pytest.raises(RunError, match="from step 1 "):
        train(tiny, data=shapes, epochs=6, accumulate=4, work_dir=tmp_path)


def test_an_update_that_ruins_the_weights_is_not_saved(tiny, shapes, tmp_path, monkeypatch):
    def raise_the_rate(hook, runner, *args, **kwargs):
        if runner.iter == 7:  # the last step of the second epoch
            for group in runner.optim_wrapper.optimizer.param_groups:
                group["lr"] = 1e30

    monkeypatch.setattr(ProgressHook, "before_train_iter", raise_the_rate)
    with pytest.raises(RunError, match="not finite from step 8"):
        train(tiny, data=shapes, epochs=3, work_dir=tmp_path)
    assert last(tmp_path)["meta"]["iter"] == 4


def test_lack_of_memory_names_remedies(tiny, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ProgressHook, "before_train_iter", lambda *a, **k: torch.empty(2**60))
    assert main(["train", str(tiny), "--data", str(shapes), "--work-dir", str(tmp_path)]) == 1
    message = capsys.readouterr().err
    assert all(remedy in message for remedy in ("with_cp", "--amp", "--image-size"))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_corrupt_image_is_named(workers, tiny, shapes, tmp_path, capsys):
    photo = Path(shutil.copytree(shapes, tmp_path / "data"), "train/0003.png")
    photo.write_bytes(photo.read_bytes()[:2000])
    command = f"train {tiny} --data {tmp_path}/data --work-dir {tmp_path} --seed 0 --cfg-options"
    options = [f"train_dataloader.num_workers={workers}", "train_dataloader.sampler.shuffle=False"]
    assert main([*command.split(), *options]) == 2
    message = capsys.readouterr().err
    assert str(photo) in message and "Traceback" not in message
    assert last(tmp_path)["meta"]["iter"] == 1


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    write_checkpoint(dict(state_dict=dict(a=torch.ones(1))), tmp_path / "last.pth")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(RunError, match=r"Cannot write .*last\.pth"):
            write_checkpoint(dict(state_dict=dict(a=torch.zeros(10**6))), tmp_path / "last.pth")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert last(tmp_path)["state_dict"]["a"].tolist() == [1]
    assert [path.name for path in tmp_path.iterdir()] == ["last.pth"]


@OPTIM_WRAPPERS.register_module(force=True)
class ScaledOnCpu(AmpOptimWrapper):
    """mmengine's loss scaling, without the GPU that it asks for."""

    def __init__(self, **options):
        OptimWrapper.__init__(self, **options)
        self.loss_scaler, self._scale_update_param = torch.amp.GradScaler("cpu"), None

    optim_context = OptimWrapper.optim_context


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflows", [12, 999])
def test_loss_scaling_may_overflow_for_a_while_only(
    overflows, fused, tiny, shapes, tmp_path, monkeypatch
):
    def spoil_gradients(hook, runner):
        weight = runner.model.backbone.patch_embed.proj.weight
        weight.register_hook(lambda grad: grad * torch.inf if runner.iter < overflows else grad)

    monkeypatch.setattr(ProgressHook, "before_run", spoil_gradients)
    wrapper = {"optim_wrapper.type": "ScaledOnCpu", "optim_wrapper.optimizer.fused": fused}
    options = dict(
        data=shapes, work_dir=tmp_path, cfg_options=wrapper | {"train_cfg.val_interval": 9}
    )
    if overflows == 999:  # 16 halvings bring the scale to 1
        with pytest.raises(RunError, match="not finite from step 17 "):
            train(tiny, epochs=9, **options)
    else:
        train(tiny, epochs=4, **options)
        assert last(tmp_path)["optimizer"]["state"][0]["step"] == 4
