"""Let a config inherit from `swin_det::NAME.py`. mmengine 0.10 knows only OpenMMLab's packages."""

from pathlib import Path

from mmengine.config import Config

_PREFIX = "swin_det::"


def resolve_in(folder: Path) -> None:
    mmengines = Config._get_cfg_path

    def find(base: str, child: str) -> tuple[str, str | None]:
        if not base.startswith(_PREFIX):
            return mmengines(base, child)
        return str(folder / f"{base.removeprefix(_PREFIX).removesuffix('.py')}.py"), None

    Config._get_cfg_path = staticmethod(find)
