"""The private parts of mmengine that are needed outside a run. This imports no torch.

Importing it lets a config inherit from `swin_det::NAME.py`; mmengine 0.10 knows only OpenMMLab's
packages.
"""

from mmengine.config import Config

from swin_det.constants import CONFIGS
from swin_det.weights.zoo import MMDET, mmdet_configs

_PREFIX = "swin_det::"
_find_in_mmengine = Config._get_cfg_path


def _find_base(base: str, child: str) -> tuple[str, str | None]:
    if base.startswith(_PREFIX):
        return str(CONFIGS / f"{base.removeprefix(_PREFIX).removesuffix('.py')}.py"), None
    # mmengine would read a hundred metafiles for each base, which takes over a second a config.
    if base.startswith(MMDET) and (file := mmdet_configs() / base.removeprefix(MMDET)).is_file():
        return str(file), "mmdet"
    return _find_in_mmengine(base, child)


Config._get_cfg_path = staticmethod(_find_base)
