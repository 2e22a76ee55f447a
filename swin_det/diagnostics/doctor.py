"""What is installed, and what will run where."""

import platform
from importlib import import_module
from importlib.metadata import packages_distributions, version

import torch

from swin_det import __version__
from swin_det.compat import mmcv_ops
from swin_det.constants import CONFIGS
from swin_det.ops import backends, kernels

_NEEDED = ("torch", "torchvision", "mmdet", "mmengine", "mmcv", "cv2", "pycocotools")
_OPTIONAL = (
    "onnx",
    "onnxruntime",
    "openvino",
    "hotcoco",
    "tensorboard",
    "wandb",
    "mlflow",
    "triton",
)
_WINDOW, _HEAD_WIDTH = (7, 7), 32  # Swin-T's


def doctor() -> dict[str, str]:
    import_module("mmdet")  # shows whether it loads, and has the ops supplied
    python = f"{platform.python_version()} on {platform.platform()}"
    facts = {"swin-det": __version__, "python": python}
    providers = packages_distributions()
    for module in (*_NEEDED, *_OPTIONAL):
        found = [f"{name} {version(name)}" for name in dict.fromkeys(providers.get(module, ()))]
        clash = " (they share a folder: keep one)" if len(found) > 1 else ""
        facts[module] = ", ".join(found).removeprefix(f"{module} ") + clash or "not installed"

    cpu = f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    devices = {"cpu": cpu}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
    for device, description in devices.items():
        maps = torch.zeros(1, *_WINDOW, 3 * _HEAD_WIDTH, device=device)
        arguments = ("auto", maps, _WINDOW, _HEAD_WIDTH, 0.0)
        backend = backends.choose(*arguments).__name__.split(".")[-1]
        if backends.fuses(*arguments):
            backend = "triton, in fused blocks"
        facts[device] = f"{description}; attention back end: {backend}"
    if not torch.cuda.is_available():
        facts["cuda"] = "no GPU found" if torch.version.cuda else "this torch is built without it"
    facts["fast path"] = _fast_path()
    ops = "from torchvision and torch" if mmcv_ops.is_supplied() else "from the compiled mmcv"
    return facts | {"mmcv's ops": ops, "configs": str(CONFIGS)}


def _fast_path() -> str:
    """Return whether `--execution auto` gives fused blocks, batched heads and graphs."""
    if not torch.cuda.is_available():
        return "off, as it needs a CUDA GPU"
    if reason := kernels.unavailable_reason(torch.device("cuda", torch.cuda.current_device())):
        return f"off ({reason})"
    return "on: fused blocks, batched R-CNN heads and CUDA graphs"
