"""Load a config, and report its mistakes as such."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from importlib import invalidate_caches
from itertools import takewhile
from pathlib import Path
from traceback import walk_tb
from typing import Any

from mmengine.config import Config
from mmengine.registry import Registry

from swin_det.config_dicts import Overrides, nested_dicts, own_modules
from swin_det.constants import CONFIGS
from swin_det.errors import InputError, MissingOpError, RunError
from swin_det.models.stock_code import is_known_code
from swin_det.weights.zoo import MMDET, find_on_hub, find_published, mmdet_configs

_CHECKPOINT_SUFFIXES = (".pth", ".pt", ".safetensors", ".bin", ".ckpt")


def is_config(source: str | Path) -> bool:
    """Return whether it names a config, not a checkpoint."""
    is_shipped = (CONFIGS / f"{source}.py").is_file()
    return is_shipped or Path(source).suffix in (".py", ".json", ".yaml", ".yml")


def is_checkpoint(source: str | Path) -> bool:
    """Return whether it is a published detector's name, an address, or a file of weights."""
    is_named = find_published(source) is not None or "://" in str(source)
    is_folder = os.path.isfile(Path(source).expanduser() / "config.json")  # noqa: PTH113 (Path.is_file raises on a name that is too long)
    return is_named or is_folder or Path(source).suffix in _CHECKPOINT_SUFFIXES


def load_config(path_or_name: str | Path) -> Config:
    shipped = {path.stem: path for path in sorted(CONFIGS.glob("*.py"))}
    path = Path(path_or_name).expanduser()
    if is_checkpoint(path_or_name):
        published = find_published(path_or_name) or find_on_hub(str(path_or_name))
        its_config = f" Its config is {published.config}." if published else ""
        raise InputError(
            f"{path_or_name} is a checkpoint, and a config is wanted here.{its_config} To train "
            "from a checkpoint, use `swin-det train CONFIG --from CHECKPOINT`."
        )
    if str(path_or_name).startswith(MMDET):
        path = mmdet_configs() / str(path_or_name).removeprefix(MMDET)
    if not path.is_file():
        name = str(path_or_name).removesuffix(".py")
        if name not in shipped:
            raise InputError(f"There is no config {path}. Give a file, or: {', '.join(shipped)}.")
        path = shipped[name]
    folder = path.absolute().parent
    if (
        not folder.is_relative_to(mmdet_configs())
        and folder != CONFIGS
        and str(folder) not in sys.path
    ):
        sys.path.append(str(folder))  # for the modules beside it, also in data workers
    invalidate_caches()
    with config_errors(f"Cannot read the config {path}"):
        cfg = Config.fromfile(path)
        cfg.default_scope = cfg.get("default_scope") or "mmdet"
        _name_types(cfg)
    if "model" not in cfg:
        raise InputError(f"The config {path} has no model. Give a whole detector's config.")
    return cfg


def modules_beside(cfg: Config) -> dict[str, Path]:
    """Return the files that have been imported from a config's folder, by their paths there."""
    folder, found = Path(cfg.filename).absolute().parent, {}
    for name, module in list(sys.modules.items()) if own_modules(cfg) else ():
        stem = name.replace(".", "/")
        for path in (f"{stem}.py", f"{stem}/__init__.py"):
            if getattr(module, "__dict__", {}).get(
                "__file__"
            ) == f"{folder}{os.sep}{Path(path)}" and not name.startswith("swin_det"):
                found[path] = folder / path
    return found


def require_keys(cfg: Config, *keys: str) -> None:
    if not all(map(cfg.get, keys)):
        raise InputError(f"{cfg.filename} needs {', '.join(keys[:-1])} and {keys[-1]}.")


def stated_in(cfg: Config, overrides: Overrides, key: str) -> Any:
    """Return a top-level entry, as `--cfg-options` or else the config has it."""
    return overrides.values.get(key, cfg.get(key))


def merge_options(cfg: Config, options: Mapping[str, Any] | None) -> None:
    with config_errors("Cannot apply --cfg-options"):
        if options:
            cfg.merge_from_dict(deepcopy(dict(options)))
            _name_types(cfg)


def _name_types(cfg: Config) -> None:
    """Put names in place of the classes of a pure-Python config, so that all configs are alike."""
    for node in nested_dicts(list(cfg.values())):
        for key in node.keys() & {"type", "constructor"}:
            if hasattr(kind := node[key], "__qualname__"):
                node[key] = _name_of(kind, cfg.get("default_scope"))
                if not is_known_code(kind) and kind.__module__ not in own_modules(cfg):
                    cfg.merge_from_dict(
                        {"custom_imports.imports": [*own_modules(cfg), kind.__module__]}
                    )


def _name_of(kind: Any, scope: str | None) -> Any:
    """Return what mmdet's registries call a class or a function, or else its dotted path."""
    from mmcv import ops
    from mmdet import registry

    if kind in vars(ops).values() and kind.__name__ in vars(ops):  # mmdet looks there for these
        return kind.__name__
    for each in vars(registry).values() if scope == "mmdet" else ():
        if isinstance(each, Registry):
            each.import_from_location()
            known = (each.parent.module_dict if each.parent else {}) | each.module_dict
            if name := next((name for name in known if known[name] is kind), None):
                return name
    return kind if "<locals>" in kind.__qualname__ else f"{kind.__module__}.{kind.__qualname__}"


@contextmanager
def config_errors(context: str) -> Iterator[None]:
    """Report as the user's mistake what fails after we hand a config to OpenMMLab's code, which
    rejects one with any type of exception. A failure in our own code stays a bug."""
    try:
        yield
    except (InputError, RunError, MemoryError, MissingOpError):
        raise
    except Exception as error:
        modules = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
        below_ours = takewhile(lambda name: not name.startswith("swin_det."), reversed(modules))
        if not any(name.startswith(("mmengine.", "mmcv.", "mmdet.")) for name in below_ours):
            raise
        raise InputError(f"{context}: {type(error).__name__}: {error}") from error
