"""That the benchmark runs and reports fairly. Nothing here depends on a speed."""

import sys
from pathlib import Path

import pytest
import torch

from benchmarks import host, peers, timing
from benchmarks.__main__ import main
from benchmarks.gpu_check import Part, check, parts


@pytest.mark.parametrize("name", peers.installed())
def test_peers_have_our_size(name):
    shape = peers.Shape(8, (2, 2, 2, 2), (1, 2, 2, 4), window=4)
    images = torch.zeros(1, 3, 128, 160)
    sizes = [
        [output.numel() for output in model(images)]
        for model in (peers.BUILDERS[name](shape), peers.ours(shape))
    ]
    assert sizes[0] == sizes[1]


def test_ratios_are_taken_within_a_round():
    assert timing.speed_up([1, 2, 4], [3, 4, 4]) == "2.00x (1.00-3.00)"


@pytest.mark.slow
def test_prints_a_table(monkeypatch, capsys):
    arguments = "tiny-infer-fp32 held-* --size 32 32 --rounds 1 --peers reference"
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments.split()])
    main()
    speed, memory = (line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:])
    assert speed[0] == "| tiny-infer-fp32" and speed[2].endswith(")")
    assert 0 < float(memory[2].removesuffix(" of it")) < 1


def test_the_gpu_check_goes_on_after_a_failure_and_reports_it(capsys):
    parts = [Part("Fails", ["no_such_module"], 1), Part("Runs", ["platform"], 1, "a goal")]
    assert not check(parts)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert rows[0].startswith("| Fails | failed: ") and "no_such_module" in rows[0]
    assert rows[1].startswith("| Runs | ") and "failed" not in rows[1] and "a goal" in rows[1]


def test_the_gpu_check_names_tests_that_exist(tmp_path):
    named = [word for word in parts(tmp_path)[-1].arguments if word.startswith("tests/")]
    assert (
        named and [name for name in named if not (Path(__file__).parents[1] / name).exists()] == []
    )


@pytest.mark.slow
def test_the_hosts_share_is_timed_on_photos_and_a_video(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["host", "--images", "2", "--rounds", "1"])
    host.main()
    timed = [line.split(",")[0] for line in capsys.readouterr().out.splitlines() if " ms " in line]
    assert timed == ["folder", "video"] * 2
