"""The stages of `predict` overlap, keep their order, and hold little."""

import shutil
import threading
import time
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_det.errors import GraphError
from swin_det.inference import overlap
from swin_det.inference.overlap import Threads, in_order, read_ahead
from swin_det.inference.torch_predictor.predictor import TorchPredictor
from tests.datasets import write_source
from tests.predictions import results, run


@given(st.lists(st.integers(0, 3), max_size=20), st.integers(0, 6))
def test_results_keep_their_order_and_few_items_are_taken_ahead(delays, threads):
    taken = []

    def work(number):
        time.sleep(delays[number] / 2000)
        return number

    items = (taken.append(number) or number for number in range(len(delays)))
    found = [(each, len(taken)) for each in in_order(work, items, threads, lambda _: 0)]
    assert [number for number, _ in found] == list(range(len(delays)))
    assert all(count - number <= 7 for number, count in found)


def test_large_items_go_one_by_one():
    taken = []
    items = (taken.append(number) or number for number in range(5))
    found = in_order(str, items, 4, lambda _: overlap._MAX_BYTES_AHEAD + 1)
    assert [len(taken) for _ in found] == [1, 2, 3, 4, 5]


def test_work_overlaps():
    together = threading.Barrier(3, timeout=30)
    assert sorted(in_order(lambda _: together.wait(), range(3), 3, lambda _: 0)) == [0, 1, 2]


@pytest.mark.parametrize("threads", [0, 2])
def test_an_error_comes_after_the_items_before_it(threads):
    seen = []
    with pytest.raises(ZeroDivisionError):
        for value in read_ahead((6 // number for number in (3, 2, 1, 0, 1)), threads):
            seen.append(value)
    assert seen == [2, 3, 6]


@pytest.fixture
def checkpoint(trained):
    return trained[0] / "last.pth"


def test_threads_change_no_file_and_no_message(checkpoint, shapes, tmp_path, monkeypatch, capsys):
    inputs = shutil.copytree(shapes / "train", tmp_path / "in")
    (inputs / "0003.png").write_text("no picture")
    write_source(inputs / "0005.mov", (64, 64), range(0, 400, 40))
    outcomes, before = [], threading.active_count()
    for threads in (Threads(0, 0), Threads(3, 3)):
        monkeypatch.setattr(Threads, "suiting", lambda *_, threads=threads: threads)
        out = tmp_path / f"out{threads.files}"
        flags = ["--score=0.05", "--batch-size=2", "--max-detections=2", "--save=csv"]
        assert run(checkpoint, inputs, "--out", out, *flags) == 1
        warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
        outcomes.append(({f.name: f.read_bytes() for f in out.iterdir()}, sorted(warnings)))
    assert outcomes[0] == outcomes[1]
    assert len(outcomes[0][1]) == 2 and {"0008.png", "0005.mov.mp4"} < outcomes[0][0].keys()
    assert threading.active_count() <= before + 1  # the progress bar's


@pytest.mark.parametrize("is_video", [False, True])
def test_a_batch_that_is_too_large_is_let_go_before_its_images_are_tried(
    is_video, checkpoint, shapes, tmp_path, monkeypatch, capsys
):
    held, predict = [], TorchPredictor.predict

    def with_little_memory(predictor, images, options):
        activations = torch.zeros(1)
        if len(images) > 1 or any(earlier() is not None for earlier in held):
            held.append(weakref.ref(activations))
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return predict(predictor, images, options)

    monkeypatch.setattr(TorchPredictor, "predict", with_little_memory)
    write_source(tmp_path / "film.mov", (64, 64), range(0, 200, 40))
    source = tmp_path / "film.mov" if is_video else shapes / "val"
    assert run(checkpoint, source, "--out", tmp_path / "out", "--batch-size=4") == 0
    said = capsys.readouterr()
    assert len(held) == 1 and "Images: 5." in said.out and "Skipped" not in said.err


def test_a_lost_gpu_ends_the_run_and_keeps_its_results(checkpoint, shapes, tmp_path, monkeypatch):
    calls, predict = [], TorchPredictor.predict

    def failing_at_the_third(*given):
        calls.append(1)
        if len(calls) > 2:
            raise GraphError()
        return predict(*given)

    monkeypatch.setattr(TorchPredictor, "predict", failing_at_the_third)
    assert run(checkpoint, shapes / "val", "--out", tmp_path, "--score=0.05") == 1
    assert len(calls) == 3 and {record["image_id"] for record in results(tmp_path)} == {1, 2}
