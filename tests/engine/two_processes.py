"""What each of two processes runs for test_many_processes.py. It saves what it saw."""

import os
import signal
import sys
from copy import deepcopy
from pathlib import Path

import torch

from swin_det.batched.detector import batched_losses
from swin_det.batched.packing import PACKED
from swin_det.commands.evaluate import evaluate
from swin_det.engine.console import ProgressHook
from swin_det.engine.seeding import seed_step
from swin_det.engine.train import train
from swin_det.errors import Stopped
from swin_det.ops.masked_norm import masked_batch_norm
from tests.detectors import tiny_config
from tests.helpers import speed_up_mmengine

VARIANTS = {
    "plain": ("demo", {}),
    "cascade": ("cascade_mask_rcnn_swin_t", {}),
    "lite": ("mask_rcnn_swin_t_lite", {}),
    "frozen": ("demo", {"model.backbone.frozen_stages": 2}),
    "with_cp": ("demo", {"model.backbone.with_cp": True}),
    "accumulating": ("demo", {"optim_wrapper.accumulative_counts": 2}),
    "batched": ("cascade_mask_rcnn_swin_t", {}),
    "skipping": (
        "demo",
        {
            "model.backbone.with_cp": True,
            "model.neck.start_level": 1,
            "model.rpn_head.anchor_generator.strides": [8, 16, 32, 64, 128],
            "model.roi_head.bbox_roi_extractor.featmap_strides": [8, 16, 32],
            "model.roi_head.mask_roi_extractor.featmap_strides": [8, 16, 32],
        },
    ),
}


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def observe(seen):
    def before_step(hook, runner, batch_idx, data_batch):
        if runner.iter:
            return
        alone = deepcopy(runner.model.module)
        if runner.plan.execution == "batched":
            losses = batched_losses(alone, data_batch[PACKED])
        else:
            losses = alone(**alone.data_preprocessor(deepcopy(data_batch), True), mode="loss")
        alone.parse_losses(losses)[0].backward()
        seen["alone"] = gradients(alone)
        seed_step(runner.seed, runner.rank, 0)

        def before_update(*_):
            seen.setdefault("together", gradients(runner.model.module))

        runner.optim_wrapper.optimizer.register_step_pre_hook(before_update)

    ProgressHook.before_train_iter = before_step
    ProgressHook.after_run = lambda _, run: seen.update(weights=run.model.module.state_dict())


def record_writes(folder, written):
    def audit(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_write and str(arguments[0]).startswith((str(folder), ".dist_test")):
            written.append(str(arguments[0]))

    sys.addaudithook(audit)


def synchronised_norm(rank):
    """This process's share of one masked batch norm, and the same share of torch's over all."""
    torch.manual_seed(0)
    maps, grads = torch.randn(2, 2, 5, 3, 2, 2) * 2 + 1
    is_real = torch.tensor([[1, 1, 0, 1, 0], [0, 1, 0, 0, 0]]).bool()
    maps, grads = maps.requires_grad_(), grads * is_real[..., None, None, None]
    ours, theirs = torch.nn.SyncBatchNorm(3), torch.nn.BatchNorm2d(3)
    found = masked_batch_norm(maps[rank], is_real[rank], ours)
    expected = torch.zeros_like(maps).index_put((is_real,), theirs(maps[is_real]))
    return [
        (
            found[is_real[rank]],
            torch.autograd.grad(found, maps, grads[rank])[0][rank],
            ours.running_var,
        ),
        (
            expected[rank, is_real[rank]],
            torch.autograd.grad(expected, maps, grads)[0][rank],
            theirs.running_var,
        ),
    ]


def stop_one_process(hook, runner, **_):
    if runner.rank == 1 and runner.iter == 2:
        os.kill(os.getpid(), signal.SIGTERM)


def die_in_second_epoch(hook, runner, **_):
    if runner.rank == 1 and runner.iter == 3:
        os.kill(os.getpid(), signal.SIGKILL)


def main(data, checkpoint, folder, names):
    speed_up_mmengine(setattr)
    rank, results, written = int(os.environ["RANK"]), {}, []
    record_writes(folder / "runs", written)
    options = dict(data=data, epochs=2, seed=0, launcher="pytorch")
    for name in ("plain", *names):
        config, changes = VARIANTS[name]
        observe(results.setdefault(name, {}))
        tiny_config(config).dump(file := folder / f"{name}_{rank}.py")
        changes = changes | {"optim_wrapper.clip_grad": None}
        execution = "batched" if name == "batched" else "stock"
        work_dir = folder / "runs" / name
        train(file, work_dir=work_dir, cfg_options=changes, execution=execution, **options)
        sys.modules["swin_det.reporting.results"].write_report = lambda *_: None  # once is enough
    del ProgressHook.after_run
    results["norms"] = synchronised_norm(rank)
    ProgressHook.before_train_iter = stop_one_process
    try:
        changes = {"train_cfg.val_interval": 9}
        longer = options | dict(epochs=8, execution="batched", cfg_options=changes)
        train(folder / f"plain_{rank}.py", work_dir=folder / "stopped", **longer)
    except Stopped as stop:
        results["stopped"] = str(stop)
    evaluate("demo", checkpoint, data=data, work_dir=folder / "test", launcher="pytorch")
    evaluate(checkpoint, data=data, work_dir=folder / "tta", tta=True, launcher="pytorch")
    torch.save(results | dict(written=written), folder / f"seen_{rank}.pth")

    ProgressHook.before_train_iter = die_in_second_epoch
    changes = {"optim_wrapper.clip_grad": None}
    train(folder / f"plain_{rank}.py", work_dir=folder / "killed", cfg_options=changes, **options)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), sys.argv[4:])
