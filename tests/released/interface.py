"""Describe the public interface as data. To record a release, run at its commit:

python -m tests.released.interface > tests/released/COMMIT/interface.json
"""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import swin_det

from mmdet import registry


def _signature(function):
    return [
        [p.name, p.kind.name, "required" if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def _members(thing):
    """Each callable's parameters and each attribute, as far as swin_det defines them."""
    if not inspect.isclass(thing):
        return {"()": _signature(thing)}
    members = {}
    for owner in reversed(thing.__mro__[:-1]):
        if not owner.__module__.startswith("swin_det"):
            if owner.__module__ in ("builtins", "torch.nn.modules.module"):
                members[f"is a {owner.__name__}"] = []
            continue
        for name in vars(owner):
            if name in ("__init__", "__len__") or not name.startswith("_"):
                member = getattr(thing, name)
                members[name] = _signature(member) if callable(member) else []
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    return members | {field.name: [] for field in fields}


def _flags(parser):
    flags = {}
    for action in parser._actions:
        if not isinstance(action, argparse._SubParsersAction | argparse._HelpAction):
            position = f"argument {sum(name.startswith('argument') for name in flags) + 1}"
            for name in action.option_strings or [position]:
                flags[name] = dict(
                    nargs=action.nargs,
                    required=action.required,
                    default=str(action.default),
                    choices=list(action.choices or ()),
                )
    return flags


def describe(parser):
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    registries = {n: r for n, r in vars(registry).items() if isinstance(r, registry.Registry)}
    configs = Path(swin_det.__file__).parents[1] / "configs"
    return dict(
        commands={n: _flags(p) for n, p in ({"swin-det": parser} | commands.choices).items()},
        names={name: _members(getattr(swin_det, name)) for name in sorted(swin_det.__all__)},
        configs=sorted(path.relative_to(configs).as_posix() for path in configs.rglob("*.py")),
        types={
            f"{title}.{name}": _signature(kind)
            for title, each in registries.items()
            for name, kind in sorted(each.module_dict.items())
            if kind.__module__.startswith("swin_det")
        },
    )


if __name__ == "__main__":
    from swin_det.cli.main import build_parser

    print(json.dumps(describe(build_parser()), indent=1))
