"""What a run leaves and says: its threshold, its table of epochs, its report and its output."""

import csv
import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swin_det import Detector, InputError, train
from swin_det.cli.main import main
from swin_det.evaluation import mistakes
from swin_det.reporting.charts import confusion_chart
from tests.runs import RELEASED


@given(st.lists(st.tuples(st.floats(2**-10, 1, width=32), st.booleans()), min_size=1))
def test_the_threshold_keeps_what_gave_the_best_f1(found):
    rates = mistakes._rates(np.array([(score, not is_right, 0) for score, is_right in found]), 1)
    if rates.f1.any():
        typed = np.float32(str(mistakes._best_threshold(rates)))
        assert (rates.scores >= typed).sum() == rates.f1.argmax() + 1


def test_auto_finds_as_many_as_the_report_counts(trained, tmp_path, capsys):
    folder = trained[0]
    page, detector = (folder / "report.html").read_text(), Detector.load(folder / "best.pth")
    threshold, count = re.search(r"best threshold is ([\d.]+): (\d+) detections", page).groups()
    assert detector.threshold == float(threshold)
    photos = str(folder / "shapes/val")
    command = ["predict", str(folder / "best.pth"), photos, "--out", str(tmp_path), "--score=auto"]
    assert main(command) == 0
    assert f"Objects: {count}." in capsys.readouterr().out


def test_auto_without_a_threshold():
    detector = Detector.load(RELEASED / "format_1.pth")
    with pytest.raises(InputError, match="records no threshold"):
        detector.predict(np.zeros((9, 9), np.uint8), score="auto")


def test_the_report_has_its_parts(trained):
    page = (trained[0] / "report.html").read_text()
    for name in ("threshold", "batches", "loss", "confusion", "worst_1"):
        assert f'alt="{name}"' in page and (trained[0] / f"report/{name}.png").exists()
    assert "<th>Labelled</th><th>Detected</th><th>Right</th><th>Precision</th>" in page


def test_more_is_darker_in_the_confusion_matrix():
    (image,) = confusion_chart(np.array([[76, 9], [5, 0]]), ["a"], [0]).axes[0].images
    (right, missed), (false, none) = image.get_array()
    assert right > missed > false > none


@pytest.mark.slow
def test_the_report_is_of_the_best_epoch(trained, shapes, tmp_path):
    """The second epoch's learning rate ruins the model."""
    ruin = [dict(type="MultiStepLR", milestones=[1], gamma=1e4)]
    options = {"param_scheduler": ruin, "optim_wrapper.optimizer.lr": 1e-6}
    options |= {"train_cfg.val_interval": 1}
    start = dict(start_from=trained[0] / "best.pth", cfg_options=options, seed=0)
    scores = train("demo", data=shapes, epochs=2, work_dir=tmp_path, **start)
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))
    best, final = (float(row["coco/bbox_mAP"]) for row in rows)
    assert [row["epoch"] for row in rows] == ["1", "2"] and float(rows[0]["loss"]) > 0
    assert final < best == scores["coco/bbox_mAP"]
    assert json.loads((tmp_path / "metrics.json").read_text()) == scores
    page = (tmp_path / "report.html").read_text()
    assert f"best.pth is from step {rows[0]['step']} of" in page
    assert re.search(r"<td>AP</td><td>([\d.]+)", page)[1] == f"{best:.3f}"


@pytest.mark.slow
def test_piped_output(trained, shapes, tmp_path):
    command = [sys.executable, "-m", "swin_det", "train", "demo", "--data", shapes, "--epochs=2"]
    command += ["--work-dir", tmp_path / "my run", "--from", trained[0] / "best.pth"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "[2/2]" in done.stdout
    assert not re.search(r"\w+Warning", done.stdout + done.stderr)
    _, *advice = shlex.split(done.stdout.rpartition("Next: ")[2].splitlines()[0])
    advice[advice.index("PHOTOS")], advice[advice.index("found")] = shapes / "val", tmp_path
    assert "--score" in advice and main(list(map(str, advice))) == 0
