"""`--logger`, with real MLflow on a local store and real W&B offline."""

import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mmengine.visualization import LocalVisBackend

from swin_det import InputError, train
from swin_det.cli.main import main
from swin_det.engine.loggers import mlflow_key
from tests.datasets import edited_copy

NAMES = ["50% (a)", "50% [a]", "../é//" + "x" * 300]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    settings = dict(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    settings |= {
        f"WANDB_{kind}_DIR": str(tmp_path / "wandb") for kind in ("CACHE", "CONFIG", "DATA")
    }
    for name, value in (settings | dict(MLFLOW_DISABLE_TELEMETRY="true")).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def renamed(contents):
    for category, name in zip(contents["categories"], NAMES, strict=True):
        category["name"] = name


def test_mlflow_and_wandb_get_every_score(tiny, shapes, tmp_path, without_report, capsys):
    import mlflow

    data, run = edited_copy(shapes, tmp_path / "data", renamed), tmp_path / "my run"
    (tmp_path / "private.py").write_text("")
    command = ["train", tiny, "--data", data, "--epochs=1", "--work-dir", run]
    assert main([*map(str, command), "--logger", "mlflow", "wandb", "tensorboard"]) == 0
    said = capsys.readouterr().out
    assert "failed" not in said and (run / "best.pth").exists() and not mlflow.active_run()

    store = f"sqlite:///{run}/mlflow.db"
    assert f"mlflow ui --backend-store-uri '{store}'" in said
    client = mlflow.MlflowClient(store)
    (logged,) = client.search_runs([client.get_experiment_by_name("swin_det").experiment_id])
    assert {"loss", "coco/bbox_mAP", "coco/segm_AR_at_1"} <= logged.data.metrics.keys()
    assert sum(key.startswith("coco/bbox_AP/") for key in logged.data.metrics) == len(NAMES)
    assert (logged.info.status, logged.info.run_name) == ("FINISHED", "my run")
    assert logged.data.params["train_cfg.max_epochs"] == "1" and not (tmp_path / "mlruns").exists()

    (record,) = run.glob("*/vis_data/wandb/offline-run-*/*.wandb")
    assert b"coco/bbox_AR@1" in record.read_bytes() and b"private.py" not in record.read_bytes()


@pytest.mark.slow
@given(st.text(), st.text())
@example(".", "..")
@example("a/b", "a_b")
def test_mlflow_takes_any_class_name(one, other):
    from mlflow.entities import Metric
    from mlflow.utils.validation import _validate_batch_log_data

    keys = [mlflow_key(f"coco/bbox_AP/{name}") for name in (one, other, one * 300)]
    _validate_batch_log_data([Metric(key, 0.0, 0, 0) for key in keys], [], [])
    assert (keys[0] == keys[1]) == (one == other)


def test_a_failing_logger_costs_nothing(
    tiny, shapes, tmp_path, without_report, monkeypatch, capsys
):
    def fail(*_, **__):
        raise ConnectionError("The server has gone.")

    for method in ("add_scalars", "close"):
        monkeypatch.setattr(LocalVisBackend, method, fail)
    train(tiny, data=shapes, epochs=2, work_dir=tmp_path / "run")
    assert (tmp_path / "run/best.pth").exists()
    assert capsys.readouterr().out.count("The server has gone.") == 1


def test_an_unknown_or_missing_logger(monkeypatch):
    with pytest.raises(InputError, match="--logger takes tensorboard, wandb, mlflow, not 'aim'"):
        train("demo", logger="aim")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"swin-det\[wandb\]"):
        train("demo", logger=["wandb"])
