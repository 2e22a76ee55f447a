"""Make all randomness in training a function of the seed, the process and the step.

A resumed run then draws what an unbroken one would, with no generator's state to save, however
many data workers there are.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

_MODEL = 0  # a step's stream for the model; those of its images follow


def seed_step(seed: int, rank: int, step: int) -> None:
    torch.manual_seed(_seed_python_and_numpy((seed, rank, step, _MODEL)))


def _seed_python_and_numpy(key: tuple[int, ...]) -> int:
    mixed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(mixed)
    np.random.seed(mixed)
    return mixed


@contextmanager
def _seeded(key: tuple[int, ...]) -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    torch.default_generator.manual_seed(_seed_python_and_numpy(key))
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class SeededDataset(Dataset):
    """Takes an index with the key to its augmentation, and is otherwise the data set."""

    def __init__(self, dataset: Any) -> None:
        self.wrapped = dataset

    def __getitem__(self, entry: Any) -> Any:
        if not isinstance(entry, tuple):
            return self.wrapped[entry]
        with _seeded(entry[1]):
            return self.wrapped[entry[0]]

    def __len__(self) -> int:
        return len(self.wrapped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "wrapped":  # asked for while a worker unpickles it
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A hook may give the data set another pipeline."""
        if name == "wrapped":
            super().__setattr__(name, value)
        else:
            setattr(self.wrapped, name, value)


class SeededBatches:
    """A batch sampler that can start in mid-epoch. It skips indices, so no image is loaded."""

    def __init__(self, batches: Any, seed: int, rank: int) -> None:
        self._batches, self._key = batches, (seed, rank)
        self.sampler = getattr(batches, "sampler", None)  # where mmengine sets the epoch
        self._steps, self._skipped, self._is_endless = range(0), 0, False

    def plan(self, first_step: int, done: int, total: int, is_endless: bool = False) -> None:
        """The next pass leaves out `done` of the `total` steps that begin at `first_step`."""
        self._steps = range(first_step + done, first_step + total)
        self._skipped, self._is_endless = done, is_endless

    def __iter__(self) -> Iterator[list[tuple[int, tuple[int, ...]]]]:
        if not self._steps:
            return
        batches = islice(self._epochs() if self._is_endless else self._batches, self._skipped, None)
        # Batches first, so that their source runs to its end and resets itself.
        for batch, step in zip(batches, self._steps, strict=False):
            yield [(index, (*self._key, step, n)) for n, index in enumerate(batch, _MODEL + 1)]

    def _epochs(self) -> Iterator[list[int]]:
        for epoch in count():
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)  # type: ignore[union-attr]
            yield from self._batches

    def __len__(self) -> int:
        return len(self._batches)


def seeded_loader(loader: DataLoader, seed: int, rank: int) -> tuple[DataLoader, SeededBatches]:
    batches = SeededBatches(loader.batch_sampler, seed, rank)
    kept = (
        "num_workers collate_fn pin_memory timeout worker_init_fn multiprocessing_context "
        "prefetch_factor persistent_workers"
    )
    options = {name: getattr(loader, name) for name in kept.split()}
    return DataLoader(SeededDataset(loader.dataset), batch_sampler=batches, **options), batches
