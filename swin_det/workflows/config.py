"""Load a config, and build a runner from it, with mistakes reported as such."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_det.compat import mmengine_config_bases
from swin_det.data.problems import Problem
from swin_det.errors import InputError, RunError, printable
from swin_det.plugin.runner import SwinDetRunner

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel; beside it in a checkout.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
mmengine_config_bases.resolve_in(SHIPPED)


def is_config(source: str | Path) -> bool:
    """As against a checkpoint."""
    return (
        Path(source).suffix in (".py", ".json", ".yaml", ".yml")
        or (SHIPPED / f"{source}.py").is_file()
    )


def load_config(path_or_name: str | Path) -> Config:
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.py"))}
    path = Path(path_or_name).expanduser()
    if not path.is_file():
        name = str(path_or_name).removesuffix(".py")
        if name not in shipped:
            raise InputError(
                f"There is no config {path}. Give a file, or one of: {', '.join(shipped)}."
            )
        path = shipped[name]
    with blaming(f"Cannot read the config {path}"):
        cfg = Config.fromfile(path)
    if "model" not in cfg:
        raise InputError(f"The config {path} has no model. Give a whole detector's config.")
    return cfg


def default_work_dir(cfg: Config) -> Path:
    return Path(cfg.get("work_dir") or Path("work_dirs", Path(cfg.filename).stem))


def merge_options(cfg: Config, options: Mapping[str, Any] | None) -> None:
    with blaming("Cannot apply --cfg-options"):
        cfg.merge_from_dict(deepcopy(dict(options or {})))


class Notes:
    """What is found out before a run has a log. It goes there, and into the report."""

    def __init__(self) -> None:
        self.records: list[tuple[int, str]] = []

    def info(self, text: str) -> None:
        self.records.append((logging.INFO, printable(text)))

    def warn(self, text: str) -> None:
        self.records.append((logging.WARNING, printable(text)))

    def add_problems(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            self.warn(f"{problem.file}: {problem}")

    def texts(self) -> list[str]:
        return [text for _, text in self.records]


def build_runner(
    cfg: Config, launcher: str, notes: Notes, checkpoint: dict[str, Any] | None
) -> SwinDetRunner:
    """`checkpoint` is the contents of `cfg.load_from`."""
    if launcher == "pytorch" and "RANK" not in os.environ:
        raise InputError("--launcher pytorch needs torchrun: torchrun --nproc-per-node N ...")
    cfg.launcher = launcher
    with blaming(f"Cannot set up a run in {cfg.work_dir} from {cfg.filename}"):
        runner = SwinDetRunner.from_cfg(cfg)
    if checkpoint is not None:
        runner.already_read[cfg.load_from] = checkpoint
    for level, text in notes.records:
        runner.logger.log(level, text)
    return runner


@contextmanager
def blaming(context: str) -> Iterator[None]:
    """A config is a program, and mmengine reports its faults with every type of exception."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(f"{context}: {type(error).__name__}: {error}") from error
