"""mmengine's logging back ends, made so that none can end a run once it has begun."""

import logging
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from mmengine.logging import print_log
from mmengine.visualization import MLflowVisBackend, WandbVisBackend

from swin_det.errors import printable

from mmdet.registry import VISBACKENDS

_MLFLOW_EXPERIMENT = "swin_det"
_MLFLOW_KEY = re.compile(r"[\w.\- ]*[\w\-]")  # between slashes, on Windows too
_MAX_KEY_PART = 80  # MLflow takes 250 characters in all


def guarded(backend: Any, work_dir: Path) -> Any:
    """Return a back end's config, with a class whose failures are warnings."""
    if not isinstance(backend, dict):
        return backend
    kind = backend.get("type")
    kind = VISBACKENDS.get(kind) if isinstance(kind, str) else kind
    if not isinstance(kind, type):  # mmengine will name the fault
        return backend
    if kind is MLflowVisBackend and not backend.get("tracking_uri"):
        backend = _mlflow_store(work_dir) | {k: v for k, v in backend.items() if v is not None}
    mended = {MLflowVisBackend: _MLflow, WandbVisBackend: _Wandb}.get(kind, kind)
    return dict(backend, type=type(kind.__name__, (_Guard, mended), {}))


class _Guard:
    """mmengine logs a validation's scores before it saves the checkpoint. A back end that cannot
    start still stops the run, at a time when nothing is lost."""

    _is_closed = False

    @cached_property
    def _failures(self) -> set[type]:
        return set()

    @contextmanager
    def _going_on(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each service has its own types
            if type(error) not in self._failures:
                self._failures.add(type(error))
                message = (
                    f"{type(self).__name__} failed, and the run goes on. Its record may have gaps; "
                    f"more failures of this kind are not shown. {type(error).__name__}: {error}"
                )
                print_log(printable(message), "current", logging.WARNING)

    def add_scalar(self, *args: Any, **kwargs: Any) -> None:
        with self._going_on():
            super().add_scalar(*args, **kwargs)  # type: ignore[misc]

    def add_scalars(self, *args: Any, **kwargs: Any) -> None:
        with self._going_on():
            super().add_scalars(*args, **kwargs)  # type: ignore[misc]

    def add_image(self, *args: Any, **kwargs: Any) -> None:
        with self._going_on():
            super().add_image(*args, **kwargs)  # type: ignore[misc]

    def close(self) -> None:
        if not self._is_closed:  # a second time, MLflow would start a new run
            self._is_closed = True
            with self._going_on():
                super().close()  # type: ignore[misc]


class _Wandb(WandbVisBackend):
    def add_config(self, config: Any, **kwargs: Any) -> None:
        """mmengine's also uploads every Python file below the current folder, unasked."""
        if self._log_code_name:
            super().add_config(config, **kwargs)
        else:
            self.experiment.config.update(config.to_dict(), allow_val_change=True)

    def close(self) -> None:
        """mmengine's calls `wandb.join`, an old name."""
        if self._env_initialized:
            self.experiment.finish()


class _MLflow(MLflowVisBackend):
    def add_config(self, config: Any, **kwargs: Any) -> None:
        super().add_config(config, **kwargs)
        if self._tracking_uri.startswith("sqlite:"):
            command = shlex.join(["mlflow", "ui", "--backend-store-uri", self._tracking_uri])
            print_log(f"To see the run in MLflow: {command}", "current")

    def add_scalar(self, name: str, *args: Any, **kwargs: Any) -> None:
        super().add_scalar(mlflow_key(name), *args, **kwargs)

    def add_scalars(self, scalar_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        super().add_scalars({mlflow_key(k): v for k, v in scalar_dict.items()}, *args, **kwargs)

    def _flatten(self, d: Any, parent_key: str = "", sep: str = ".") -> dict[str, Any]:
        entries = super()._flatten(d, parent_key, sep)
        if parent_key:
            return entries
        return {k if _MLFLOW_KEY.fullmatch(k) else mlflow_key(k): v for k, v in entries.items()}


def _mlflow_store(work_dir: Path) -> dict[str, str]:
    """mmengine ignores MLflow's variables, and asks for a store of files, which MLflow refuses."""
    options = dict(run_name=work_dir.absolute().name)
    options["exp_name"] = os.environ.get("MLFLOW_EXPERIMENT_NAME") or _MLFLOW_EXPERIMENT
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return options | dict(tracking_uri=uri)
    options["artifact_location"] = (work_dir.absolute() / "mlflow").as_uri()
    return options | dict(
        tracking_uri=f"sqlite:///{(work_dir.absolute() / 'mlflow.db').as_posix()}"
    )


def mlflow_key(key: str) -> str:
    """Return a name that MLflow takes. Different keys stay different, whatever the class names."""
    parts = re.sub(r"(?<=_AR)(_[sml])?@", r"\1_at_", key).split("/")
    if len(parts) <= 3 and all(_MLFLOW_KEY.fullmatch(p) and len(p) <= _MAX_KEY_PART for p in parts):
        return "/".join(parts)
    parts = [*parts[:2], "_".join(parts[2:])] if len(parts) > 2 else parts
    legible = "/".join(
        re.sub(r"[^\w\- ]", "_", p).strip()[: _MAX_KEY_PART - 8] or "_" for p in parts
    )
    return f"{legible}_{sha256(key.encode(errors='replace')).hexdigest()[:6]}"
