import json

import pytest
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from swin_det import SwinBackbone
from swin_det.cli.main import main
from swin_det.config.loading import load_config
from swin_det.diagnostics.info import info
from tests.detectors import build_detector
from tests.helpers import NARROW, one_and_sweep
from tests.runs import RELEASED


@pytest.mark.parametrize(
    ("config", "millions", "billions"),
    one_and_sweep(
        ("mask_rcnn_swin_t", 48, 267),
        ("mask_rcnn_swin_s_3x", 69, 359),
        ("cascade_mask_rcnn_swin_t", 86, 745),
        ("cascade_mask_rcnn_swin_s_3x", 107, 838),
        ("cascade_mask_rcnn_swin_b_3x", 145, 982),
    ),
)
@pytest.mark.slow
def test_published_figures(config, millions, billions):
    summary = info(config).summary
    assert summary.parameters == sum(part.parameters for part in summary.parts)
    assert summary.parameters == pytest.approx(millions * 1e6, rel=0.03)
    assert summary.multiply_adds == pytest.approx(billions * 1e9, rel=0.03)


def test_json_alone(capsys):
    assert main(["info", "demo", "--image-size", "128", "64", "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert [part["shape"] for part in summary["parts"][1:3]] == [[32, 16, 32], [64, 8, 16]]
    tokens, width, blocks = 16 * 32, 32, 2
    assert summary["attention"][0] == dict(
        windowed=blocks * (4 * tokens * width**2 + 2 * 4**2 * tokens * width),
        whole_map=blocks * (4 * tokens * width**2 + 2 * tokens**2 * width),
    )
    attention, mlp, merge = summary["attention"][0]["windowed"], blocks * 8, 2
    assert summary["parts"][1]["multiply_adds"] == attention + (mlp + merge) * tokens * width**2


def test_tables_and_plots(tmp_path, capsys):
    assert main(["info", "demo", "--plots", str(tmp_path / "plots")]) == 0
    assert "32x200x320" in capsys.readouterr().out
    for name in ("windows", "shift_mask", "bias_tables", "sine_channels"):
        assert len(Image.open(tmp_path / "plots" / f"{name}.png").getcolors(2**20)) > 5


def test_flop_counters_see_the_default_back_ends_layers():
    with FlopCounterMode(display=False) as counter:
        SwinBackbone(**NARROW)(torch.zeros(1, 3, 56, 56))
    assert (
        sum(counter.get_flop_counts()["SwinBackbone.stages.0.blocks.0.mlp"].values())
        == 2 * 196 * 8 * 64
    )


def test_a_stage_that_never_runs_is_not_counted():
    summary = info("mask_rcnn_swin_t_lite", (64, 64)).summary
    assert [part.name for part in summary.parts[1:5]] == ["stage 0", "stage 1", "stage 2", "neck"]
    model = build_detector(load_config("mask_rcnn_swin_t_lite").model)
    assert summary.parameters == sum(weight.numel() for weight in model.parameters()) < 16e6


def test_a_checkpoint_and_its_speed(trained, tmp_path, capsys):
    checkpoint = str(trained[0] / "best.pth")
    arguments = ["--image-size", "128", "128", "--json"]
    assert main(["info", str(trained[0] / "demo.py"), *arguments]) == 0
    of_config = json.loads(capsys.readouterr().out)
    assert main(["info", checkpoint, *arguments, "--speed", "--plots", str(tmp_path)]) == 0
    described = json.loads(capsys.readouterr().out)
    assert {key: described[key] for key in of_config} == of_config
    assert described["images"] == "validation images" and described["objects"] > 0
    assert described["latency_ms"] > 0 and described["fps"] > 0
    assert (tmp_path / "bias_tables.png").exists()


def test_the_speed_of_a_config_says_what_was_timed(tiny, capsys):
    assert main(["info", str(tiny), "--speed", "--image-size", "64", "64"]) == 0
    assert "on noise, with untrained weights" in capsys.readouterr().out


def test_a_checkpoint_is_counted_at_its_own_size_and_classes():
    summary = info(file := RELEASED / "run/best.pth").summary
    weights = torch.load(file)["state_dict"]
    assert summary.image_size == (64, 64)
    assert summary.parameters == sum(weight.numel() for weight in weights.values())
