"""mmengine's training loops, able to stop after any update and to go on exactly from there."""

import time
import warnings
from collections.abc import Generator
from contextlib import closing
from itertools import chain, repeat
from typing import Any

from mmengine.hooks import Hook
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch import nn

from swin_det.batched.packing import PACKED, Packer, PackingCollate
from swin_det.batched.support import obstacle
from swin_det.data.media.images import ImageError
from swin_det.engine.faults import in_any_process
from swin_det.engine.guard import DivergenceGuard
from swin_det.engine.seeding import seed_step, seeded_loader
from swin_det.engine.signals import StopRequest, shield_workers
from swin_det.engine.steps import make_step
from swin_det.errors import InputError, Stopped
from swin_det.models.stock_code import is_known_code
from swin_det.plugin.loading import backbones_of, unwrapped

_SECONDS_BETWEEN_SAVES = 30 * 60
_STEPS_BETWEEN_VOTES = 10


class _Resumable:
    """What the two loops share. It comes before mmengine's class."""

    runner: Runner
    dataloader: Any
    val_begin: int
    val_interval: int
    _epoch: int
    _iter: int

    def __init__(self, runner: Runner, dataloader: Any, **options: Any) -> None:
        has_own_seeds = runner._randomness_cfg.get("diff_rank_seed", False)
        loader = runner.build_dataloader(dataloader, runner.seed, has_own_seeds)
        loader, self._batches = seeded_loader(loader, runner.seed, runner.rank)
        model = unwrapped(runner.model)
        if runner.plan.execution != "stock" and obstacle(model) is None:
            loader.collate_fn = PackingCollate(loader.collate_fn, Packer.of(model))
            loader.pin_memory |= next(model.parameters()).is_cuda
        shield_workers(loader)
        super().__init__(runner, loader, **options)  # type: ignore[call-arg]
        self.stop_request = StopRequest()
        self._frozen_stages = {each: each.frozen_stages for each in backbones_of(model).values()}
        self._saved_at, self._voted_at = time.monotonic(), 0

    @property
    def is_between_updates(self) -> bool:
        """With gradients half accumulated, a checkpoint would lose them."""
        return self.runner.optim_wrapper.should_update()

    def run(self) -> nn.Module:
        runner = self.runner
        self.step = make_step(
            runner.model, runner.optim_wrapper, runner.plan.execution, runner.logger
        )
        self.guard = DivergenceGuard(self.step, runner.model, runner.optim_wrapper, runner.logger)
        if runner.val_loop is not None:
            shield_workers(runner.val_loop.dataloader)
        with self.stop_request.listening(), warnings.catch_warnings():
            # Accumulating, resuming or skipping a step all set it off, and all rightly so.
            warnings.filterwarnings("ignore", r"Detected call of `scheduler.step\(\)` before")
            try:
                return super().run()  # type: ignore[misc]
            except RuntimeError:  # a fault within a graph shows at some later call
                self.step.require_working_device()
                raise

    def _step(self, index: int, batch: Any) -> None:
        runner = self.runner
        seed_step(runner.seed, runner.rank, self._iter)
        runner.call_hook("before_train_iter", batch_idx=index, data_batch=batch)
        if isinstance(batch, dict) and any(map(_may_change_batches, runner.hooks)):
            batch.pop(PACKED, None)  # the step then packs what the hooks have left
        if any(b.frozen_stages < count for b, count in self._frozen_stages.items()):
            self._require_thawed_to_learn()
        outputs = self.guard.run_step(self._iter + 1, batch)
        runner.call_hook("after_train_iter", batch_idx=index, data_batch=batch, outputs=outputs)
        self._iter += 1
        if self.is_between_updates and self._may_vote():
            self._voted_at = self._iter
            is_late = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES
            signal_number, is_due = in_any_process(self.stop_request.signal_number, is_late)
            if signal_number or is_due:
                self.save()
            self.stop_if_asked(signal_number)

    def _require_thawed_to_learn(self) -> None:
        """DDP averages, and the optimizer updates, only the weights that they were built with."""
        runner = self.runner
        held = {w for group in runner.optim_wrapper.param_groups for w in group["params"]}
        thawed = {w for each in self._frozen_stages for w in each.parameters() if w.requires_grad}
        if not thawed <= held or (runner.distributed and not self.step.defers_reading):
            raise InputError(
                "A hook has lowered frozen_stages, and this run cannot train the thawed weights. "
                "Set frozen_stages=-1 in the config, and let the hook freeze them in before_train."
            )
        self._frozen_stages = {each: each.frozen_stages for each in self._frozen_stages}

    def _may_vote(self) -> bool:
        """Processes agree on when to stop through their devices, which makes the hosts wait."""
        is_free = not (self.runner.distributed and self.step.defers_reading)
        return is_free or self._iter - self._voted_at >= _STEPS_BETWEEN_VOTES

    def stop_if_asked(self, signal_number: int) -> None:
        if signal_number:
            raise Stopped(signal_number, self._iter)

    def _loaded(self) -> Generator[Any, None, None]:
        """A corrupt image ends the run, but need not cost the steps since the last checkpoint."""
        first = self._iter
        try:
            yield from self.dataloader
        except ImageError:
            if self._iter > first and self.is_between_updates and not self.runner.distributed:
                self.save()
            raise

    def save(self) -> None:
        self.runner.checkpointer.save_last(self.runner, self._epoch, self._iter)
        self._saved_at = time.monotonic()

    def _repeat_validation(self, position: int, end: int) -> None:
        """A checkpoint is written before its validation, which may not have finished."""
        self._decide_current_val_interval()  # type: ignore[attr-defined]
        is_due = position % self.val_interval == 0 or position == end
        if position and is_due and position >= self.val_begin and self.runner.val_loop is not None:
            self.runner.val_loop.run()


def _may_change_batches(hook: Hook) -> bool:
    return not is_known_code(hook.before_train_iter)


class ResumableEpochLoop(_Resumable, EpochBasedTrainLoop):
    def resume_validation(self) -> None:
        if self._iter == self._epoch * len(self.dataloader):
            self._repeat_validation(self._epoch, self.max_epochs)

    def run_epoch(self) -> None:
        runner, steps = self.runner, len(self.dataloader)
        done = self._iter - self._epoch * steps
        self._batches.plan(self._epoch * steps, done, steps)
        # An epoch ends on an update, even if that leaves the last accumulation short.
        runner.optim_wrapper.initialize_count_status(runner.model, done, steps)
        runner.call_hook("before_train_epoch")
        runner.model.train()
        for index, batch in enumerate(self._loaded(), done):
            self._step(index, batch)
        if lacking := (self._epoch + 1) * steps - self._iter:
            raise InputError(
                f"The sampler of train_dataloader gave {steps - lacking} batches for an epoch of "
                f"{steps}. Use DefaultSampler, or an IterBasedTrainLoop."
            )
        runner.call_hook("after_train_epoch")
        self._epoch += 1


class ResumableStepLoop(_Resumable, IterBasedTrainLoop):
    def resume_validation(self) -> None:
        self._repeat_validation(self._iter, self.max_iters)

    def run(self) -> nn.Module:
        self._batches.plan(0, self._iter, self.max_iters, is_endless=True)
        # mmengine draws and drops a batch for each step that is done.
        with closing(self._loaded()) as batches:
            self.dataloader_iterator = chain(repeat(None, self._iter), batches)
            return super().run()

    def run_iter(self, data_batch: Any) -> None:
        self._step(self._iter, data_batch)


class LoopHook(Hook):
    """The loops' part at the points where mmengine calls hooks."""

    priority = "LOWEST"  # once the other hooks are ready

    def __init__(self) -> None:
        self._loop: ResumableEpochLoop | ResumableStepLoop | None = None

    def before_train(self, runner: Runner) -> None:
        if isinstance(runner.train_loop, ResumableEpochLoop | ResumableStepLoop):
            self._loop = runner.train_loop

    def after_train(self, runner: Runner) -> None:
        if self._loop:
            self._loop.guard.review()

    def after_val_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        # Processes may validate unequal numbers of images, so they cannot agree to stop here.
        if self._loop and not runner.distributed and self._loop.is_between_updates:
            self._loop.stop_if_asked(self._loop.stop_request.signal_number)


RESUMABLE_LOOPS = dict(EpochBasedTrainLoop=ResumableEpochLoop, IterBasedTrainLoop=ResumableStepLoop)
