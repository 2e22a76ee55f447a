"""The tutorial on variants, with the real Swin-T and ImageNet's weights."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from swin_det import Detector
from swin_det.cli.main import main
from tests.manual import commands, for_each_version
from tests.runs import load


@pytest.mark.slow
@pytest.mark.usefixtures("without_report")
@for_each_version("tutorials/own_variant.md")
def test_own_variant(page, shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes, "my_photos")
    shutil.copy(shapes / "val/0001.png", "photo.jpg")
    for name, text in zip(("my_swins.py", "variant.py"), page["python"], strict=True):
        Path(name).write_text(text)
    for arguments in commands(page):
        shortened = ["--epochs", "1", "--image-size", "96", "96", "--batch-size", "2"]
        assert main(arguments + shortened * (arguments[0] == "train")) == 0, arguments
    assert "Trainable parameters: " in capsys.readouterr().out
    assert Path("pictures/attention.png").is_file()

    logs = {run: next(Path(run).glob("*/*.log")).read_text() for run in ("gated", "lora")}
    assert "new in this subclass: attn.gate (10 times)" in logs["gated"]
    stock, gated, lora = (load(Path(run))["state_dict"] for run in ("baseline", "gated", "lora"))
    frozen, learnt = "backbone.stages.0.blocks.0.attn.", "backbone.stages.2.blocks.0.attn."
    assert gated[f"{learnt}gate"].any() and lora[f"{learnt}qkv.lora_B.default.weight"].any()
    assert torch.equal(lora[f"{frozen}qkv.base_layer.weight"], stock[f"{frozen}qkv.weight"])

    assert main(["compare", "baseline", "gated", "lora", "--json"]) == 0
    records = json.loads(capsys.readouterr().out)
    trainable = [record["trainable_parameters"] for record in records]
    assert trainable[1] == trainable[0] + 6 * 384 and trainable[0] - trainable[2] > 10**7
    assert records[1]["settings"]["model.backbone.type"] == "GatedSwin"
    assert records[2]["multiply_adds"] > records[0]["multiply_adds"]
    assert Detector.load("gated/best.pth").model.backbone.block_class.__name__ == "GatedBlock"

    assert main(["convert", "lora/best.pth", "out.pth", "--to", "mmdet"]) == 2
    assert main(["export", "gated/best.pth", "out.onnx"]) == 2
    said = capsys.readouterr().err
    assert "qkv.base_layer" in said and "GatedAttention (stages.0.blocks.0.attn) cannot be" in said

    # A colleague has the checkpoint, and then the work folder.
    Path("my_swins.py").unlink()
    predict = "predict gated/best.pth photo.jpg --out found"
    script = (
        f"main({predict.split()}); exit(main({predict.split()} + ['--config', 'gated/variant.py']))"
    )
    command = [sys.executable, "-c", f"from swin_det.cli.main import main; {script}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "needs the module 'my_swins'" in done.stderr
