"""Runs with graphs. With no GPU, `recording.py` stands in for CUDA's."""

from contextlib import nullcontext
from unittest.mock import MagicMock

import pytest
import torch

from swin_det.batched import graphs
from swin_det.cli.main import main
from swin_det.engine.console import ProgressHook
from swin_det.engine.train import train
from tests.batched.cases import small_config
from tests.engine import recording
from tests.helpers import one_and_sweep
from tests.runs import ON_CPU, load

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_report")]
ON_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
NO_GRAPHS = "The run goes on without CUDA graphs"


@pytest.fixture
def run(shapes, tmp_path):
    """Train eight steps on images of two or more sizes, and return the last checkpoint."""

    def run(execution, name="mask", changes=None, **options):
        cfg = small_config(name, changes=changes)
        cfg.model.backbone.attention = "triton"
        scales = [(30, 30), (32, 32), (50, 50)]
        resize = dict(type="RandomChoiceResize", scales=scales, keep_ratio=True)
        cfg.train_dataloader.dataset.pipeline[2:-1] = [resize]
        cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
        cfg.dump(tmp_path / "small.py")
        folder = tmp_path / execution
        options = dict(data=shapes, epochs=2, seed=1, work_dir=folder) | options
        train(tmp_path / "small.py", execution=execution, **options)
        return load(folder)

    return run


def assert_same_weights(one, other):
    torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
    assert one["history"]["losses"] == other["history"]["losses"]


@ON_CPU
@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("cascade", {"model.backbone.with_cp": True}, dict(accumulate=3)),
        *one_and_sweep(("lite", {}, {}), ("mask", {}, dict(amp=True)), ("faster", {}, {})),
    ],
)
def test_replays_on_other_batches_give_the_plain_steps_weights(
    name, changes, options, run, recorder, capsys
):
    graphed = run("graphed", name, changes, **options)
    assert NO_GRAPHS not in capsys.readouterr().out
    assert 2 <= len(recorder.graphs) < sum(graph.replays for graph in recorder.graphs) == 8
    assert_same_weights(graphed, run("batched", name, changes, **options))


@ON_CPU
def test_the_number_of_graphs_is_bounded(run, recorder, monkeypatch):
    held = []
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 1)
    monkeypatch.setattr(graphs, "_LEAST_INPUT_BYTES", 0)  # so that the buffer has to grow too

    def count(hook, runner, **_):
        held.append(len(runner.train_loop.step._graphs._graphs))

    with monkeypatch.context() as patch:
        patch.setattr(ProgressHook, "after_train_iter", count)
        graphed = run("graphed")
    assert held == [1] * 8 and len(recorder.graphs) > 2
    assert_same_weights(graphed, run("batched"))


CHANGES = dict(
    loss_weight=lambda model: setattr(model.rpn_head.loss_cls, "loss_weight", 7.0),
    threshold=lambda model: setattr(model.roi_head.bbox_assigner, "neg_iou_thr", 0.01),
    config=lambda model: model.train_cfg.rpn_proposal.update(max_per_img=3),
    freezing=lambda model: model.neck.requires_grad_(False),
    backbone_hook=lambda model: model.backbone.norm1.register_forward_hook(lambda *a: a[2] * 2),
    head_hook=lambda model: model.roi_head.bbox_head.loss_cls.register_forward_hook(
        lambda *a: a[2] * 2
    ),
)


@ON_CPU
@pytest.mark.parametrize(
    "change", ["loss_weight", *one_and_sweep("head_hook", *list(CHANGES)[1:-1])]
)
def test_a_hooks_change_to_the_model_takes_effect(change, run, recorder, monkeypatch):
    def after_step(hook, runner, **_):
        if runner.iter == 4:
            CHANGES[change](runner.model)

    monkeypatch.setattr(ProgressHook, "after_train_iter", after_step)
    assert_same_weights(run("graphed", accumulate=2), run("batched", accumulate=2))


@ON_CPU
def test_a_hook_that_keeps_changing_the_model_ends_the_captures(run, recorder, monkeypatch, capsys):
    def after_step(hook, runner, **_):
        runner.model.rpn_head.loss_cls.loss_weight *= 0.9

    monkeypatch.setattr(ProgressHook, "after_train_iter", after_step)
    run("graphed")
    assert len(recorder.graphs) == 3
    assert "no CUDA graphs because of a hook that keeps changing" in capsys.readouterr().out


def failing_capture(recorder, patch, after=0):
    capture = recorder.capture

    def fail(work):
        if len(recorder.graphs) >= after:
            raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2 GiB")
        return capture(work)

    patch.setattr(recorder, "capture", fail)


def replay_that_loses_gradients(recorder, patch):
    replay = recording.Graph.replay

    def without_sums(graph):
        graph.calls = [call for call in graph.calls if "_foreach_add_" not in str(call[0])]
        replay(graph)

    patch.setattr(recording.Graph, "replay", without_sums)


def step_that_waits(recorder, patch):
    patch.setattr("swin_det.batched.rpn.clip", lambda boxes, sizes: boxes * bool(sizes.all()))


FAULTS = {
    "CUDA out of memory": lambda recorder, patch: failing_capture(recorder, patch, after=1),
    "the first replay differs from the plain step": replay_that_loses_gradients,
    "called a synchronizing operation": step_that_waits,
}


@ON_CPU
@pytest.mark.parametrize("cause", FAULTS)
def test_after_a_fault_the_run_says_so_and_loses_nothing(cause, run, recorder, monkeypatch, capsys):
    FAULTS[cause](recorder, monkeypatch)
    graphed = run("graphed", "cascade")
    (line,) = (line for line in capsys.readouterr().out.splitlines() if NO_GRAPHS in line)
    assert cause in line
    assert_same_weights(graphed, run("batched", "cascade"))


@ON_CPU
@pytest.mark.parametrize("is_in_capture", [True, False])
def test_a_lost_device_ends_the_run_with_the_command_that_resumes_it(
    is_in_capture, tiny, shapes, tmp_path, recorder, monkeypatch, capsys
):
    def lose_device(hook, runner, **_):
        if runner.iter == 5:
            assert len(recorder.graphs) == 2  # validation's own, and still the step's first
            recorder.works = False
            if not is_in_capture:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            runner.model.rpn_head.loss_cls.loss_weight = 2.0  # which needs a new graph
            failing_capture(recorder, patch)

    command = f"train {tiny} --data {shapes} --work-dir {tmp_path} --epochs 2 --execution graphed"
    command += " --cfg-options model.backbone.attention=triton"
    with monkeypatch.context() as patch:
        patch.setattr(ProgressHook, "after_train_iter", lose_device)
        assert main(command.split()) == 1
    advice = capsys.readouterr().err.partition("To go on: swin-det ")[2].split()
    assert advice[-3:] == ["--execution", "batched", "--resume"]
    assert load(tmp_path)["meta"]["iter"] == 4
    assert main(advice) == 0 and load(tmp_path)["meta"]["iter"] == 8


@ON_CPU
def test_a_first_step_that_is_not_finite_proves_nothing(run, recorder, monkeypatch, capsys):
    def spoil(hook, runner, batch_idx, data_batch):
        assert bool(recorder.graphs) == (runner.iter > 1)
        data_batch["inputs"] = [
            i * (1.0 if runner.iter else torch.nan) for i in data_batch["inputs"]
        ]

    monkeypatch.setattr(ProgressHook, "before_train_iter", spoil)
    run("graphed", epochs=1)
    log = capsys.readouterr().out
    assert "Step 1 is skipped" in log and NO_GRAPHS not in log


@ON_CPU
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"env_cfg.cudnn_benchmark": True}, "cudnn_benchmark"),
        ({"randomness.deterministic": True}, "deterministic"),
    ],
)
def test_where_a_graph_cannot_serve_the_step_runs_without(changes, cause, run, recorder, capsys):
    run("graphed", changes=changes, epochs=1)
    assert f"the batched step, with no CUDA graphs because of {cause}" in capsys.readouterr().out
    assert not recorder.graphs


@pytest.fixture
def cuda(monkeypatch):
    cuda = MagicMock()
    cuda.stream.side_effect = lambda stream: nullcontext()
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(torch, "zeros", cuda.zeros)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", cuda.end_pool, raising=False)
    return cuda


def calls_of(cuda, *names):
    found = (call[0].rpartition(".")[2] for call in cuda.mock_calls)
    return [name for name in found if name in names]


def test_a_rehearsal_puts_the_debug_mode_back(cuda):
    cuda.work.side_effect = RuntimeError("called a synchronizing CUDA operation")
    with pytest.raises(RuntimeError):
        graphs.CudaRecorder().rehearse(cuda.work)
    modes = [call.args[0] for call in cuda.set_sync_debug_mode.mock_calls]
    assert modes == ["error", cuda.get_sync_debug_mode()]
    assert calls_of(cuda, "wait_stream", "work") == ["wait_stream", "work", "wait_stream"]


@pytest.mark.parametrize("ends", [True, False])
def test_a_capture_that_fails_is_ended(ends, cuda):
    cuda.work.side_effect = ValueError("the cause")
    cuda.CUDAGraph().capture_end.side_effect = [None] if ends else [RuntimeError(), None]
    with pytest.raises(ValueError, match="the cause"):
        graphs.CudaRecorder().capture(cuda.work)
    recovery = [] if ends else ["end_pool", "capture_begin", "zeros", "capture_end"]
    expected = ["capture_begin", "work", "capture_end", *recovery]
    assert calls_of(cuda, *expected) == expected


@ON_GPU
@pytest.mark.parametrize("name", ["mask", "cascade", "lite"])
@pytest.mark.parametrize(
    ("changes", "options"),
    [({}, {}), ({"model.backbone.with_cp": True}, dict(accumulate=2, amp=False))],
)
def test_on_a_gpu_graphs_give_the_plain_steps_losses(name, changes, options, run, capsys):
    changes = changes | {"optim_wrapper.optimizer.lr": 0.0}  # so that rounding does not add up
    graphed = run("graphed", name, changes, **options)["history"]["losses"]
    log = capsys.readouterr().out
    assert "in CUDA graphs" in log and NO_GRAPHS not in log
    plain = run("batched", name, changes, **options)["history"]["losses"]
    torch.testing.assert_close(graphed, plain, rtol=1e-3, atol=1e-4)


@ON_GPU
def test_on_a_gpu_the_device_works_after_a_capture_that_fails():
    recorder, value = graphs.CudaRecorder(), torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError):
        recorder.capture(value.item)
    assert recorder.device_works()
