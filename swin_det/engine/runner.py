"""mmengine's runner, with strict and safe loading, exact resuming and a quiet console."""

import glob
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any
from uuid import uuid4

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.dist import all_gather_object, master_only
from mmengine.logging import MessageHub, MMLogger
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODEL_WRAPPERS
from mmengine.runner import BaseLoop, Runner
from mmengine.visualization import Visualizer
from torch import nn
from torch.utils.data import DataLoader

from swin_det.batched.support import describe_obstacle
from swin_det.choices import Plan
from swin_det.compat import torch_fixes
from swin_det.config.apply import apply
from swin_det.config.data import with_preloaded_annotations
from swin_det.config.loading import config_errors, modules_beside
from swin_det.data.labels.splits import RunData
from swin_det.engine.batch_picture import BatchPictureHook
from swin_det.engine.console import ProgressHook, tidy_log
from swin_det.engine.dry_run import DryRunHook
from swin_det.engine.history import HistoryHook
from swin_det.engine.label_watch import LabelWatchHook
from swin_det.engine.loggers import guarded
from swin_det.engine.loops import RESUMABLE_LOOPS, LoopHook
from swin_det.engine.message_hub import DeferringHub
from swin_det.engine.process import describe_device
from swin_det.engine.scoring_loops import PredictorTestLoop, PredictorValLoop, with_predictor
from swin_det.engine.start import start_from
from swin_det.errors import InputError
from swin_det.faults import PREDICTING_REMEDY, TRAINING_REMEDY, explaining_faults
from swin_det.files import replacing
from swin_det.log import Notes
from swin_det.models.stock_code import is_known_code
from swin_det.planning.building import build_model
from swin_det.plugin.checkpointer import Best, Checkpointer, without_timings
from swin_det.plugin.loading import backbones_of, load_every_weight, unwrapped
from swin_det.plugin.metric import evaluation_of
from swin_det.plugin.param_groups import Members, fit_saved_state, merge_groups
from swin_det.weights.checkpoint import Checkpoint
from swin_det.work_folder import LAST, SPLIT, WorkFolder

from mmdet.models import FPN


class _LiteralConfig(Config):
    @property
    def pretty_text(self) -> str:
        """Reading a config fills in templates such as {{fileDirname}}, even within a class's name.
        Two braces meet only inside a string, where the second can be an escape."""
        return super().pretty_text.replace("{{", "{\\x7b")


class SwinDetRunner(Runner):
    """A runner that loads safely and resumes exactly. Make one with `prepare`."""

    plan: Plan
    notes: Notes
    best: Best  # once it has trained. Only the first process knows which it is.
    _latest_metrics: Mapping[str, Any] = MappingProxyType({})
    _checkpoint: Checkpoint | None = None
    _listing: Mapping[str, list[str]] | None = None  # of the split
    _calls_hooks = True
    _group_members: Members | None = None  # of the optimizer's merged groups

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.history, self._progress = HistoryHook(), ProgressHook()
        for hook in (self.history, self._progress, BatchPictureHook(), LoopHook()):
            self.register_hook(hook)
        # Where a config has a checkpoint hook of its own kind, ours only writes files for that one.
        ours = (hook for hook in self.hooks if isinstance(hook, Checkpointer))
        self.checkpointer = next(ours, Checkpointer())

    @classmethod
    def prepare(
        cls, cfg: Config, plan: Plan, data: RunData, checkpoint: Checkpoint | None, notes: Notes
    ) -> "SwinDetRunner":
        """Return a runner that does what `plan` says, with its loops built on `data`. It starts
        from `checkpoint`, or resumes or tests it."""
        if plan.request.launcher == "pytorch" and "RANK" not in os.environ:
            raise InputError("--launcher pytorch needs torchrun: torchrun --nproc-per-node N ...")
        cfg = apply(cfg, plan)
        object.__setattr__(cfg, "__class__", _LiteralConfig)
        with config_errors(f"Cannot set up a run in {cfg.work_dir} from {cfg.filename}"):
            runner = cls.from_cfg(cfg)
        runner.plan, runner.notes, runner._checkpoint = plan, notes, checkpoint
        notes.info(describe_device())
        notes.log(runner.logger)
        runner._listing = data.listing
        for phase, splits in data.splits.items():
            parts = [vars(runner).get(f"_{phase}_{part}") for part in ("dataloader", "evaluator")]
            with (
                config_errors(f"Cannot load the {phase} data"),
                with_preloaded_annotations(splits, *parts),
            ):
                getattr(runner, f"{phase}_loop")  # the first read builds it
        if plan.trains:
            runner.checkpointer.begin(runner, plan.record, checkpoint if plan.resumes else None)
            if not plan.resumes:
                runner.register_hook(DryRunHook())
            if data.training_labels:
                runner.register_hook(LabelWatchHook(data.training_labels))
        return runner

    def build_model(self, model: dict[str, Any]) -> nn.Module:
        return build_model(model, self.cfg.get("default_scope"))

    def train(self) -> nn.Module:
        with self._tidying_up(), explaining_faults(TRAINING_REMEDY):
            try:
                model = super().train()
            finally:
                self.checkpointer.finish_writing()
            self.best = self._scored_best()
            return model

    def _scored_best(self) -> Best:
        """Return the best validation, or else the latest. One that dates from before a resume is
        run again, for its detections."""
        latest = evaluation_of(self.val_evaluator) if self.val_loop else None
        best = self.checkpointer.best
        if best is None or (best.step == self.iter and self._latest_metrics):
            best = Best(self.iter, dict(self._latest_metrics), latest)
        if not all_gather_object(bool(latest and not best.evaluation))[0]:
            return best
        self.checkpointer.load_best(self)
        self._calls_hooks = False  # the run is over, and this is no part of it
        metrics = without_timings(self.val_loop.run())
        return Best(best.step, metrics, evaluation_of(self.val_evaluator))

    def call_hook(self, fn_name: str, **kwargs: Any) -> None:
        if fn_name == "after_train":  # a hook may then read the checkpoints
            self.checkpointer.finish_writing()
        if self._calls_hooks:
            super().call_hook(fn_name, **kwargs)
        if fn_name == "before_train":
            self._take_over_folder()
            if resume_validation := getattr(self.train_loop, "resume_validation", None):
                resume_validation()  # once every hook is ready, and the best so far is known
        elif fn_name == "after_val_epoch":
            self._latest_metrics = without_timings(kwargs["metrics"] or {})

    @master_only
    def _take_over_folder(self) -> None:
        """Up to here, a run that is refused has changed nothing but its own dated folder."""
        dated, file = self._dated_config, self.config_file
        # With its modules, the folder is all that somebody else needs to use the weights.
        copies = {file.name: dated} if file != dated else {}
        if Path(self.cfg.filename).resolve().parent != Path(self.work_dir).resolve():
            copies |= modules_beside(self.cfg)
        self.checkpointer.take_over_folder(self, [SPLIT, *map(glob.escape, copies)])
        if self._listing is not None:
            with replacing(Path(self.work_dir, SPLIT)) as listing:
                listing.write(json.dumps(self._listing, indent=1).encode())
        for name, source in copies.items():
            if not Path(self.work_dir, name).exists():  # a resumed run keeps what it began with
                with replacing(Path(self.work_dir, name)) as copy:
                    copy.write(source.read_bytes())

    def test(self) -> dict[str, Any]:
        with self._tidying_up(), explaining_faults(PREDICTING_REMEDY):
            return super().test()

    @contextmanager
    def _tidying_up(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._progress.close()
            self.visualizer.close()  # after a failure too, or the next run would log into this one
            for loop in (self._train_loop, self._val_loop, self._test_loop):
                if isinstance(loop, BaseLoop) and isinstance(loop.dataloader, DataLoader):
                    torch_fixes.end_workers(loop.dataloader)

    def build_train_loop(self, loop: BaseLoop | dict[str, Any]) -> BaseLoop:
        if isinstance(loop, dict):
            options = {key: value for key, value in loop.items() if key != "_scope_"}
            by_epoch = options.pop("by_epoch", None)
            kind = options.pop("type", "EpochBasedTrainLoop" if by_epoch else "IterBasedTrainLoop")
            if resumable := RESUMABLE_LOOPS.get(getattr(kind, "__name__", kind)):
                return resumable(self, self._train_dataloader, **options)
            if self.plan.execution != "stock":
                self.logger.warning(describe_obstacle(f"train_cfg.type ({kind})"))
        return super().build_train_loop(loop)

    def load_or_resume(self) -> None:
        super().load_or_resume()
        if self._train_loop is not None and len(set(all_gather_object(self.iter))) > 1:
            raise InputError(
                f"The processes found different checkpoints in {self.work_dir}. Every machine "
                f"needs to read its {LAST}: use a shared folder, or copy the file."
            )

    def build_val_loop(self, loop: BaseLoop | dict[str, Any]) -> BaseLoop:
        return super().build_val_loop(with_predictor(loop, PredictorValLoop))

    def build_test_loop(self, loop: BaseLoop | dict[str, Any]) -> BaseLoop:
        return super().build_test_loop(with_predictor(loop, PredictorTestLoop))

    @property
    def _has_cpu_processes(self) -> bool:
        """mmengine 0.10 takes every process of a torchrun job to own a CUDA device."""
        return self.launcher == "pytorch" and get_device() == "cpu"

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        if self._has_cpu_processes and not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")  # mmengine then skips its own start-up
        super().setup_env(env_cfg)
        # The log's folder is named by the second, in which an earlier run may have started too.
        log_folder = WorkFolder(Path(self.work_dir)).free_path(self.timestamp)
        self._timestamp = all_gather_object(log_folder.name)[0]

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if self.distributed:
            self.cfg.setdefault("find_unused_parameters", not _uses_every_map(model))
        if not self._has_cpu_processes:
            return super().wrap_model(model_wrapper_cfg, model)
        usual = dict(
            type="MMDistributedDataParallel",
            module=revert_sync_batchnorm(model),  # torch's SyncBN has no CPU kernel
            broadcast_buffers=False,
            find_unused_parameters=self.cfg.find_unused_parameters,
        )
        return MODEL_WRAPPERS.build(dict(model_wrapper_cfg or {}), default_args=usual)

    # mmengine keeps one of these three for each name, so a second run would use the first one's.
    def build_message_hub(self, message_hub: dict[str, Any] | None = None) -> MessageHub:
        return DeferringHub.get_instance(uuid4().hex)

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs, name=uuid4().hex)
        tidy_log(logger)
        return logger

    def build_visualizer(self, visualizer: Visualizer | dict[str, Any] | None = None) -> Visualizer:
        if isinstance(visualizer, dict):
            backends = visualizer.get("vis_backends") or []
            backends = backends if isinstance(backends, list | tuple) else [backends]
            backends = [guarded(backend, Path(self.work_dir)) for backend in backends]
            visualizer = dict(visualizer, name=uuid4().hex, vis_backends=backends)
        return super().build_visualizer(visualizer)

    @property
    def _dated_config(self) -> Path:
        return Path(self.log_dir, Path(self.cfg.filename or "config.py").name)

    @property
    def config_file(self) -> Path:
        """Where the run's whole config is, which is never over the user's own."""
        path = Path(self.work_dir, self._dated_config.name)
        return self._dated_config if path.resolve() == Path(self.cfg.filename).resolve() else path

    @master_only
    def dump_config(self) -> None:
        self.cfg.dump(self._dated_config)

    def save_checkpoint(self, out_dir: str, filename: str, *_: Any, **options: Any) -> None:
        """Write the file in our format. mmengine's own do not load in current torch."""
        switches = dict(optimizer="save_optimizer", param_schedulers="save_param_scheduler")
        parts = {part for part, switch in switches.items() if options.get(switch, True)}
        meta = dict(epoch=self.epoch + 1, iter=self.iter) | (options.get("meta") or {})
        path = Path(out_dir, filename)
        self.checkpointer.save_extra(self, path, meta["epoch"], meta["iter"], parts)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        """Saved optimizer states have a place for the weights after a backbone's last output.
        Frozen stages get one too where a user's hook might thaw them."""
        backbones = backbones_of(unwrapped(self.model)).values()
        still = [
            w for each in backbones for module in each.idle_modules() for w in module.parameters()
        ]
        if self.plan.record.seen is not None and not all(
            is_known_code(type(h)) for h in self.hooks
        ):
            still += [weight for each in backbones for weight in each.frozen_weights()]
        idle = nn.ParameterList(weight for weight in still if not weight.requires_grad)
        idle.requires_grad_(True)
        try:
            built = super().build_optim_wrapper(optim_wrapper)
        finally:
            idle.requires_grad_(False)
        if built is not optim_wrapper and hasattr(built, "optimizer"):  # resuming asks again
            self._group_members = merge_groups(built.optimizer)
        return built

    def _init_model_weights(self) -> None:
        if self._load_from:  # it brings the backbone, so spare the download
            for backbone in backbones_of(unwrapped(self.model)).values():
                backbone.is_init = True
        super()._init_model_weights()

    def load_checkpoint(self, filename: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Load the checkpoint that `prepare` was given, and let go of it."""
        checkpoint, self._checkpoint = self._checkpoint, None
        assert checkpoint is not None
        meta = {k: v for k, v in checkpoint.meta.items() if k != "config"}  # mmengine would run it
        contents = checkpoint.extras | dict(state_dict=checkpoint.weights, meta=meta)
        self.call_hook("after_load_checkpoint", checkpoint=contents)
        checkpoint = replace(checkpoint, weights=contents["state_dict"])
        if self.plan.trains and not self.plan.resumes:
            classes = tuple(self.train_dataloader.dataset.metainfo.get("classes", ()))
            start_from(unwrapped(self.model), checkpoint, self.cfg.model, classes)
        else:
            load_every_weight(unwrapped(self.model), checkpoint)
            self.logger.info(f"Loaded {len(checkpoint.weights)} tensors from {filename}")
        if self.plan.resumes and self._group_members:
            fit_saved_state(contents, self.optim_wrapper.optimizer, self._group_members)
        self._has_loaded = True
        return contents


def _uses_every_map(model: nn.Module) -> bool:
    """DDP waits for a gradient of every weight, and the norm of an unused map gets none."""
    neck = getattr(model, "neck", None)
    return isinstance(neck, FPN) and len(neck.lateral_convs) == neck.num_ins
