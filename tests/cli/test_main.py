import json
import subprocess
import sys
from pathlib import Path

import pytest

from swin_det.cli.main import main
from tests.datasets import edited_copy, first

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "mentions"),
    [
        ("train mask_rcnn_swin_t", ["data/coco/annotations", "--data", "demo"]),
        ("train mask_rcnn", ["no config", "mask_rcnn_swin_t"]),
        ("train demo --data nowhere", ["nowhere", "--data"]),
        ("train demo --data . ", ["annotations/instances_train.json", "--train-file"]),
        ("train demo --images .", ["--data"]),
        ("check nowhere", ["nowhere"]),
        ("eval gone.json gone.json", ["gone.json"]),
        ("train demo --data {data} --cfg-options model.backbone.num_heads=3,3,3,3", ["num_heads"]),
        ("train demo --data {data} --launcher pytorch", ["torchrun"]),
        ("train demo --data {data} --resume gone.pth", ["gone.pth"]),
        ("test demo gone.pth --data {data}", ["gone.pth"]),
        ("test demo gone.pth --out found.json", [".pkl"]),
    ],
)
def test_a_mistake_gives_one_message(arguments, mentions, shapes, capsys):
    assert main(arguments.format(data=shapes).split()) == 2
    message = capsys.readouterr().err
    assert all(text in message for text in mentions), message
    assert "Traceback" not in message


@pytest.mark.parametrize(
    ("edit", "mention"),
    [
        (first("images", file_name="absent.png"), "absent.png"),
        (first("images", width=64), "is 128x128, stated 64x128"),
    ],
)
def test_bad_data_stops_before_training(edit, mention, shapes, tmp_path, capsys):
    data = edited_copy(shapes, tmp_path / "data", edit, splits=["val"])
    assert main(["train", "demo", "--data", str(data)]) == 2
    assert mention in capsys.readouterr().err
    assert not (tmp_path / "work_dirs").exists()


def test_tools_in_two_processes(shapes, tmp_path):
    def torchrun(tool, *arguments):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command = [ROOT / "tools" / tool, ROOT / "configs/demo.py", *arguments, "--data", shapes]
        local = ["--standalone", "--local-addr=127.0.0.1"]
        subprocess.run([*launcher, *local, *command, "--launcher=pytorch"], check=True, timeout=300)

    torchrun("train.py", "--epochs=3", "--batch-size=1", "--amp", "--seed=0")
    torchrun("test.py", "work_dirs/demo/last.pth")
    validated, tested = (
        json.loads((tmp_path / "work_dirs/demo" / name).read_text())
        for name in ("metrics.json", "test/metrics.json")
    )
    assert tested == validated
    assert tested["coco/bbox_mAP_50"] > 0
