"""Run a Python script, or one of mmdet's tools, with the plugin loaded first."""

import runpy
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from swin_det.errors import InputError
from swin_det.weights.zoo import mmdet_configs


class _Arguments(list[str]):
    """A spawned process gets `sys.argv`, and then imports the script again. Unpickling this class
    imports swin_det before the script imports mmdet."""


def find_script(name: str) -> Path:
    """Return the file, or the tool of mmdet's whose path ends so, such as `analyze_logs`."""
    if (path := Path(name).expanduser()).is_file():
        return path
    root = mmdet_configs().with_name("tools")
    tools = sorted(root.rglob("*.py"), key=lambda tool: (len(tool.parts), tool))
    ending = Path(f"{name.removesuffix('.py')}.py").parts
    for tool in tools:
        if tool.relative_to(root.parent).parts[-len(ending) :] == ending:
            return tool
    usual = [tool.stem for tool in tools if tool.parent in (root, root / "analysis_tools")]
    raise InputError(
        f"There is no file {path}, and mmdet has no such tool. It has {', '.join(usual)}, "
        f"and others in {root}."
    )


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """Run it as `python SCRIPT ARGUMENTS` would."""
    import_module("swin_det.plugin")
    _load_checkpoints_safely()
    earlier = sys.argv, sys.path.copy()
    sys.argv = _Arguments([str(script), *arguments])
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        sys.argv, sys.path[:] = earlier


def _load_checkpoints_safely() -> None:
    """mmengine's checkpoints hold its log as objects, so current torch refuses them."""
    from mmengine.runner import CheckpointLoader

    from swin_det.weights.safe_loading import Unread, load_safely

    def load(filename: str, map_location: Any = None) -> Any:
        if not (path := Path(filename).expanduser()).is_file():
            raise FileNotFoundError(f"There is no checkpoint {path}.")
        contents = load_safely(path)
        hub = contents.get("message_hub", {}) if isinstance(contents, dict) else {}
        for part in hub.keys() & {"log_scalars", "runtime_info"}:
            hub[part] = {k: v for k, v in hub[part].items() if not isinstance(v, Unread)}
        return contents

    CheckpointLoader.register_scheme(prefixes="", loader=load, force=True)
