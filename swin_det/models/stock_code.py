"""Tell whether the code that a fast form stands in for is still the code that it was written for.

It may have been overridden, replaced while the program runs, or edited in its file.
"""

import sys
from hashlib import sha256
from importlib.resources import files
from inspect import isfunction
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from swin_det.ops import kernels

# The plain Swin, with the digest of each file as the fast forms know it. After an edit, change
# `fast_block.py`, `fused.py`, `ops` and `export/backbone_graph.py` to match, and then the digest.
PLAIN_FILES = {
    "models/block.py": "1f77b176c020",
    "models/patches.py": "4c8f88e59843",
    "models/trunk.py": "af764c4e4614",
    "models/v2.py": "977fe6a7a802",
    "ops/reference.py": "2704ad91f4a8",
}
_PLAIN_MODULES = [f"swin_det.{name[:-3].replace('/', '.')}" for name in PLAIN_FILES]
_KNOWN_PACKAGES = ("torch", "mmengine", "mmcv", "mmdet", "swin_det")


def digest_of(name: str) -> str:
    """Return the digest of one of our files, whatever its line ends."""
    return sha256((files("swin_det") / name).read_text("utf-8").encode()).hexdigest()[:12]


def edited_files() -> list[str]:
    present = (name for name in PLAIN_FILES if (files("swin_det") / name).is_file())
    return [name for name in present if digest_of(name) != PLAIN_FILES[name]]


_WAS_EDITED = bool(edited_files())


def is_known_code(code: object) -> bool:
    """Return whether a class or a function is ours, or from a library that we build on."""
    return _is_known(getattr(code, "__module__", None) or "")


def _is_known(module: str) -> bool:
    return module.partition(".")[0] in _KNOWN_PACKAGES


def plain_swin_is_intact() -> bool:
    """Return whether the plain Swin's files, and the functions in them, are unchanged."""
    if torch.compiler.is_compiling():  # which could not follow the checks below
        return not _WAS_EDITED
    modules = filter(None, map(sys.modules.get, _PLAIN_MODULES))
    return all(_inspected(module).is_stock for module in modules)


def has_stock_code(layer: nn.Module) -> bool:
    """Return whether each of a layer's methods is the one that a known library defines."""
    if torch.compiler.is_compiling():
        return is_known_code(type(layer))
    for kind in type(layer).__mro__:
        if kind is nn.Module:
            break
        found = _inspected(kind)
        if not (found.is_stock and found.methods.isdisjoint(vars(layer))):
            return False
    return True


class _Inspection(NamedTuple):
    is_stock: bool
    methods: frozenset[str]
    members: list[Any]  # as they were, so that any change is noticed
    functions: list[Any]
    ids: list[int]
    codes: list[Any]


_inspections: dict[type | ModuleType, _Inspection] = {}


def _inspected(owner: type | ModuleType) -> _Inspection:
    """Inspect a class or a module, anew whenever it has changed. This runs at each forward pass."""
    found, members = _inspections.get(owner), vars(owner)
    is_current = found and found.ids == list(map(id, members.values()))
    if found and is_current and found.codes == [each.__code__ for each in found.functions]:
        return found
    methods: dict[str, Any] = {
        name: member.fget if isinstance(member, property) else getattr(member, "__func__", member)
        for name, member in members.items()
        if (name == "__call__" or not name.startswith("__")) and not isinstance(member, type)
    }
    if isinstance(owner, ModuleType):
        methods = {
            name: each
            for name, each in methods.items()
            if isfunction(each) and each.__globals__.get("__name__") not in sys.stdlib_module_names
        }
        is_stock = all(map(_is_from_known_module, methods.values())) and _is_unedited()
    else:
        methods = {name: each for name, each in methods.items() if callable(each)}
        is_stock = all(_is_original(each, owner) for each in methods.values())
    functions, kept = list(filter(isfunction, methods.values())), list(members.values())
    codes = [each.__code__ for each in functions]
    found = _Inspection(is_stock, frozenset(methods), kept, functions, list(map(id, kept)), codes)
    _inspections[owner] = found
    return found


def _is_from_known_module(function: Any) -> bool:
    """Its `__module__` would not tell, as `functools.wraps` copies that."""
    return _is_known(function.__globals__.get("__name__", ""))


def _is_original(method: Any, owner: type) -> bool:
    """Return whether it was written in its class's file. A known library may have decorated it."""
    if not (isfunction(method) and _is_from_known_module(method)):
        return False
    if hasattr(method, "__wrapped__"):
        return _is_original(method.__wrapped__, owner)
    return method.__code__.co_filename == getattr(sys.modules.get(owner.__module__), "__file__", "")


def _is_unedited() -> bool:
    if edited := edited_files():
        kernels.warn_once(
            f"swin_det's {' and '.join(edited)} has been edited, so the backbone runs that code, "
            "and not its fast forms. A subclass would leave the other blocks fast."
        )
    return not edited
