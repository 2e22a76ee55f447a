"""The commands' choices and defaults, apart from the code that is slow to import."""

from pathlib import Path

SCORERS = ("pycocotools", "hotcoco")
CHECKPOINT_LAYOUTS = ("swin-det", "mmdet", "official")
EXECUTIONS = ("auto", "stock", "batched", "graphed")
EXPORT_PARTS = ("backbone", "detector", "end-to-end")
LABEL_OUTPUTS = ("coco", "yolo", "labelme", "csv")
LOGGERS = ("tensorboard", "wandb", "mlflow")
RUNTIMES = ("onnxruntime", "openvino")
STOCK_SWINS = ("SwinBackbone", "SwinV2Backbone", "SwinTransformer")  # the last is mmdet's
SPLITS = ("train", "val", "test")
TABLE_FORMATS = ("markdown", "latex", "csv")
DEFAULT_SCORE = 0.3
COCO_MAX_DETECTIONS = 100

_PACKAGE = Path(__file__).resolve().parent
# Inside the package when installed from a wheel; beside it in a checkout.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
