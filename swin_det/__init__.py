"""The Swin Transformer as a backbone for MMDetection.

Importing the package registers `SwinBackbone` and supplies the ops that `mmcv-lite` lacks,
so import it before `mmdet.models` or `mmdet.apis`.
"""

from importlib.util import find_spec

from swin_det.models.sine import SinePositionEmbedding

__version__ = "0.1.0"
__all__ = ["SinePositionEmbedding"]

# `ops` and `models` stay importable on a machine that has torch alone.
if find_spec("mmdet") is not None:
    from swin_det.plugin import SwinBackbone, SwinClassifier

    # isort: split
    from swin_det.errors import InputError, RunError
    from swin_det.inference.detections import Detections
    from swin_det.workflows.detector import Detector
    from swin_det.workflows.evaluate import evaluate
    from swin_det.workflows.train import train

    __all__ += ["Detections", "Detector", "SwinBackbone", "SwinClassifier", "evaluate", "train"]
    __all__ += ["InputError", "RunError"]
