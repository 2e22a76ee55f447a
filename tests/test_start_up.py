"""What a new process loads, and that the plugin is there however it gets to mmdet."""

import subprocess
import sys

import pytest

from tests.datasets import annotation_file
from tests.manual import ROOT


def run(program, *arguments):
    ended = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()


@pytest.mark.parametrize(
    "line", ["--help", "--version", "train --help", "check {0} --draw {2}", "eval {1} {1}"]
)
def test_light_commands_import_no_torch(line, shapes, tmp_path):
    program = """
import sys
from swin_det.cli.main import main
try:
    status = main()
except SystemExit as exit:
    status = exit.code
assert status == 0 and not {"torch", "mmengine", "cv2"} & sys.modules.keys()
"""
    run(program, *line.format(shapes, annotation_file(shapes, "val"), tmp_path).split())


@pytest.mark.slow
def test_the_plugin_is_registered_in_any_order():
    """Each order has a process of its own, forked once what they all need has been imported."""
    program = """
import os, sys, torch.distributed.fsdp, torchvision, transformers.models.auto.tokenization_auto
import cv2, matplotlib.pyplot, scipy.optimize, scipy.stats
assert not {"swin_det", "mmengine", "mmcv", "mmdet"} & sys.modules.keys()
for imports in sys.argv[1:]:
    if not os.fork():
        exec(imports)
        from mmdet.registry import HOOKS, MODELS
        assert "SwinBackbone" in MODELS.module_dict and "LastAndBestHook" in HOOKS.module_dict
        import mmcv.ops
        assert len(mmcv.ops.nms(torch.tensor([[0.0, 0, 2, 2]] * 2), torch.ones(2), 0.5)[1]) == 1
        os._exit(0)
    assert os.wait()[1] == 0, imports
"""
    run(
        program,
        "import swin_det, mmdet.apis",
        "import mmdet, swin_det",
        "import swin_det, mmcv.ops",
        "from swin_det.plugin.metric import NamedCocoMetric",
    )


@pytest.mark.slow
def test_a_spawned_worker_loads_one_of_mmdets_own_data_sets(shapes):
    program = """
import sys, swin_det
from mmdet.datasets import CocoDataset
from torch.utils.data import DataLoader
images = CocoDataset(ann_file=sys.argv[1], data_prefix=dict(img=""), test_mode=True)
loader = DataLoader(images, num_workers=1, multiprocessing_context="spawn", collate_fn=len)
assert sum(loader) == 5
"""
    run(program, annotation_file(shapes, "val"))


@pytest.mark.slow
def test_the_model_imports_with_torch_alone():
    program = """
import sys
sys.modules.update(dict.fromkeys(["mmdet", "mmcv", "mmengine", "wrapt", "torchvision"]))
import swin_det.models.trunk
assert swin_det.SinePositionEmbedding and swin_det.InputError
"""
    run(program)


@pytest.mark.parametrize("command", ["train", "test"])
def test_mmdets_script_names_are_our_commands(command):
    usage = subprocess.check_output([sys.executable, ROOT / f"tools/{command}.py", "--help"])
    assert usage.startswith(f"usage: swin-det {command} ".encode())


def test_predicting_on_photos_imports_no_pyav(trained, shapes, tmp_path):
    program = """
import sys
from swin_det.cli.main import main
assert main() == 0 and "av" not in sys.modules
"""
    run(program, "predict", trained[0] / "last.pth", shapes / "val", "--out", tmp_path)
