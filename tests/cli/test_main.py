import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from swin_det.cli.main import main
from swin_det.diagnostics.doctor import doctor
from tests.datasets import edited_copy, first


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "mentions"),
    [
        ("train mask_rcnn_swin_t", ["data/coco/annotations", "--data", "demo"]),
        ("train mask_rcnn", ["no config", "mask_rcnn_swin_t"]),
        ("train demo --data nowhere", ["nowhere", "--data"]),
        ("train demo --data . ", ["no labels", "COCO JSON, YOLO", "--train-file"]),
        ("train demo --images .", ["--data"]),
        ("check nowhere", ["nowhere"]),
        ("eval gone.json gone.json", ["gone.json"]),
        ("train demo --data {data} --cfg-options model.backbone.num_heads=3,3,3,3", ["num_heads"]),
        ("train demo --data {data} --launcher pytorch", ["torchrun"]),
        ("train demo --data {data} --resume gone.pth", ["gone.pth"]),
        ("test demo gone.pth --data {data}", ["gone.pth"]),
        ("test demo --data {data} gone.pth", ["no checkpoint file", "gone.pth"]),
        ("test --data {data} gone.pth", ["no checkpoint file", "gone.pth"]),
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


def test_the_version_is_that_of_the_installed_package(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"swin-det {version('swin-det')}\n"


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    facts = capsys.readouterr().out
    assert f"torch        {version('torch')}\n" in facts
    assert "attention back end: sdpa" in facts and "from torchvision" in facts
    assert "fast path    off, as it needs a CUDA GPU\n" in facts


@pytest.mark.parametrize(
    ("reason", "line"),
    [(None, "on: "), ("Triton is not installed", "off (Triton is not installed)")],
)
def test_doctor_says_whether_a_gpu_gets_the_fast_path(reason, line, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    monkeypatch.setattr("swin_det.ops.kernels.unavailable_reason", lambda device: reason)
    assert doctor()["fast path"].startswith(line)


@pytest.mark.slow
def test_a_server_without_libgl(tmp_path):
    (tmp_path / "cv2.py").write_text(
        "raise ImportError('libGL.so.1: cannot open shared object file')"
    )
    command = [Path(sys.executable).with_name("swin-det"), "doctor"]
    environment = os.environ | dict(PYTHONPATH=str(tmp_path))
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "apt-get install libgl1" in ended.stderr and "Traceback" not in ended.stderr


@pytest.mark.parametrize(
    "line", ["--traceback eval a.json a.json", "eval a.json a.json --traceback"]
)
def test_traceback_shows_the_cause(line, capsys):
    Path("a.json").write_text("{")
    assert main(line.split()) == 2
    message = capsys.readouterr().err
    assert "JSONDecodeError" in message and message.count("InputError: ") == 1


@pytest.mark.parametrize("option", ["model.neck.type=Absent", "train_dataloader.batch_size=0"])
def test_a_mistake_in_a_config_is_the_users(option, tiny, shapes):
    assert main(["train", str(tiny), "--data", str(shapes), "--cfg-options", option]) == 2


@pytest.mark.parametrize(
    "target", ["models.trunk.PatchEmbedding", "plugin.dataset.unknown_classes"]
)
def test_a_bug_of_ours_is_not_blamed_on_the_config(target, tiny, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(f"swin_det.{target}", None)
    fewer_classes = "val_dataloader.dataset.metainfo.classes=[disc]"
    with pytest.raises(TypeError, match="not callable"):
        main(["train", str(tiny), "--data", str(shapes), "--cfg-options", fewer_classes])


@pytest.mark.parametrize("is_broken", [False, True])
def test_doctors_benchmark_recommends_only_what_is_right(is_broken, monkeypatch, capsys):
    monkeypatch.setattr(
        "swin_det.diagnostics.benchmark.ARCHS",
        dict(tiny=dict(embed_dims=8, depths=(2, 1, 1, 1), num_heads=(1,) * 4)),
    )
    monkeypatch.setattr("swin_det.diagnostics.benchmark._TIMED_ON_CPU", (1, 3, 32, 32))
    monkeypatch.setattr("swin_det.ops.triton_attention._IS_INTERPRETED", False)
    if is_broken:
        monkeypatch.setattr(
            "swin_det.models.fast_block._add", lambda tokens, branch, _: tokens + 2 * branch
        )
    assert main(["doctor", "--benchmark", "--device", "cpu"]) == 0
    output = capsys.readouterr().out
    assert "Not triton: Triton needs a CUDA device, not cpu." in output
    assert ("Not sdpa: it is wrong" in output) == is_broken == ("| sdpa" not in output)
    assert not is_broken or "Use attention='reference' for inference" in output
