"""Two CPU processes over gloo."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.distributed.run import parse_args

from swin_det.cli.main import build_parser
from swin_det.commands.evaluate import evaluate
from tests.engine.two_processes import VARIANTS
from tests.helpers import assert_all_close
from tests.manual import ROOT

pytestmark = pytest.mark.slow
IN_SUITE = ["plain", "lite", "skipping", "batched"]
IN_SWEEP = [name for name in VARIANTS if name not in IN_SUITE]


def torchrun(*command, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    return subprocess.run(
        [*launcher, "--standalone", "--local-addr=127.0.0.1", *command],
        cwd=ROOT,
        env=os.environ | dict(CUDA_VISIBLE_DEVICES=""),
        timeout=600,
        **options,
    ).returncode


def run_job(shapes, checkpoint, folder, *variants):
    """Its folder, its exit status, and what each process saw."""
    status = torchrun("-m", "tests.engine.two_processes", shapes, checkpoint, folder, *variants)
    return folder, status, *(torch.load(folder / f"seen_{rank}.pth") for rank in (0, 1))


@pytest.fixture(scope="module")
def job(shapes, trained, tmp_path_factory):
    return run_job(shapes, trained[0] / "last.pth", tmp_path_factory.mktemp("job"), *IN_SUITE[1:])


@pytest.fixture(scope="module")
def other_job(shapes, trained, tmp_path_factory):
    return run_job(shapes, trained[0] / "last.pth", tmp_path_factory.mktemp("other_job"), *IN_SWEEP)


@pytest.mark.parametrize("name", ["plain", "batched"])
def test_gradients_are_the_mean_of_the_batches_alone(job, name):
    first, second = job[2][name], job[3][name]
    mean = {name: (value + second["alone"][name]) / 2 for name, value in first["alone"].items()}
    assert_all_close(first["together"], mean)
    with pytest.raises(AssertionError):
        assert_all_close(first["together"], first["alone"])


@pytest.mark.parametrize(
    "name", [*IN_SUITE, *(pytest.param(name, marks=pytest.mark.sweep) for name in IN_SWEEP)]
)
def test_both_end_with_the_same_weights(name, request):
    job = request.getfixturevalue("job" if name in IN_SUITE else "other_job")
    first, second = job[2][name], job[3][name]
    last_stage = 2 if name == "lite" else 3
    assert first["together"][f"backbone.stages.{last_stage}.blocks.0.mlp.fc1.weight"].any()
    for key, weight in first["weights"].items():  # without SyncBN, each has its own statistics
        assert "running_" in key or weight.equal(second["weights"][key]), key


def test_masked_sync_batch_norm_equals_one_norm_over_the_real_regions(job):
    for seen in job[2:]:
        torch.testing.assert_close(*seen["norms"])


def test_a_signal_to_one_process_stops_a_batched_run_in_both(job):
    assert job[2]["stopped"] == job[3]["stopped"] == "Stopped by SIGTERM after step 10."
    assert torch.load(job[0] / "stopped/last.pth")["meta"]["iter"] == 10


def test_only_the_first_writes(job):
    assert any("last.pth" in path for path in job[2]["written"])
    assert job[3]["written"] == []


def test_a_job_that_lost_a_process_ends_and_resumes(job, shapes):
    folder, status, first, _ = job
    assert status != 0
    assert torch.load(folder / "killed/last.pth")["meta"]["iter"] == 2
    options = f"--data {shapes} --epochs 2 --work-dir {folder}/killed --launcher pytorch --resume"
    changes = ["--cfg-options", "optim_wrapper.clip_grad=None"]
    assert (
        torchrun("-m", "tests.command", "train", folder / "plain_0.py", *options.split(), *changes)
        == 0
    )
    weights = torch.load(folder / "killed/last.pth")["state_dict"]
    torch.testing.assert_close(weights, first["plain"]["weights"], rtol=0, atol=0)


def test_scores_equal_one_processs_on_an_odd_count(job, trained, shapes, tmp_path):
    checkpoint = trained[0] / "last.pth"
    scores = json.loads((job[0] / "test/metrics.json").read_text())
    assert scores == evaluate("demo", checkpoint, data=shapes, work_dir=tmp_path / "one")
    assert scores["coco/bbox_mAP_50"] > 0.3


def test_so_do_those_with_test_time_augmentation(job, trained, shapes, tmp_path, without_report):
    evaluate(trained[0] / "last.pth", data=shapes, work_dir=tmp_path, tta=True)
    for name in ("detections.json", "mistakes.csv"):
        assert (job[0] / "tta" / name).read_text() == (tmp_path / name).read_text()


@pytest.mark.parametrize("given", ["train demo", "test demo a.pth"])
def test_the_scripts_hand_their_arguments_to_torchrun_and_to_us(given):
    command, *names = given.split()
    script = [ROOT / f"tools/dist_{command}.sh", *names, "3", "--work-dir", "here"]
    line = subprocess.check_output(script, env=os.environ | dict(PYTHON="echo"), text=True)
    launch = parse_args(line.split()[2:])
    assert (launch.nproc_per_node, launch.training_script) == ("3", "swin_det")
    ours = build_parser().parse_args(launch.training_script_args)
    assert (ours.command, ours.launcher, str(ours.work_dir)) == (command, "pytorch", "here")
    assert launch.training_script_args[1 : 1 + len(names)] == names


def test_an_error_that_all_processes_meet_is_printed_once(tmp_path):
    with (tmp_path / "errors").open("w") as errors:
        assert torchrun("-m", "swin_det", "check", tmp_path / "nowhere", stderr=errors) != 0
    assert (tmp_path / "errors").read_text().count("swin-det: error:") == 1
