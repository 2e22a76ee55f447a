"""`swin-det run`, on scripts and on mmdet's own tools."""

import json
import subprocess
import sys

import pytest

from swin_det import InputError
from swin_det.commands.scripts import find_script
from tests.runs import Planned


def run(*arguments, status=0):
    command = [sys.executable, "-m", "tests.command", "run", *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == status, ended.stderr
    return ended.stdout + ended.stderr


def test_tools_are_found_by_the_end_of_their_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert {find_script(name) for name in ("test", "test.py", "tools/test.py")} == {
        find_script("test")
    }
    assert find_script("browse_dataset").parent.name == "analysis_tools"
    assert find_script("mot/browse_dataset").parent.name == "mot"
    with pytest.raises(InputError, match=r"no such tool. It has .*analyze_logs"):
        find_script("est")


@pytest.mark.slow
def test_a_script_gets_its_arguments_and_may_spawn(tmp_path):
    (tmp_path / "beside.py").write_text("STATUS = 7")
    (tmp_path / "script.py").write_text("""
import multiprocessing, sys
import mmcv.ops
from beside import STATUS
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=print, args=sys.argv[1:])
    child.start(), child.join()
    sys.exit(STATUS + child.exitcode)
""")
    assert "--help -x 1" in run(tmp_path / "script.py", "--help", "-x", 1, status=7)


@pytest.mark.slow
def test_mmdets_train_test_and_analysis_tools(tiny, shapes, tmp_path):
    """With mmengine's own checkpoints, which current torch would refuse."""
    cfg = Planned(tiny, shapes).cfg
    cfg.default_hooks.checkpoint = dict(type="CheckpointHook")
    cfg.default_hooks.logger.interval, cfg.train_cfg.max_epochs = 1, 1
    cfg.work_dir = str(tmp_path)
    cfg.dump(config := tmp_path / "config.py")
    more = ["--resume", "--cfg-options", "train_cfg.max_epochs=2"]
    commands = [["train", config], ["train", config, *more]]
    commands += [["test", config, tmp_path / "epoch_2.pth", "--out", tmp_path / "found.pkl"]]
    commands += [["eval_metric", config, tmp_path / "found.pkl"]]
    commands += [["confusion_matrix", config, tmp_path / "found.pkl", tmp_path]]
    # One process runs them all, as each would spend most of its time on imports.
    (tmp_path / "all.py").write_text(
        "import json, sys\nfrom swin_det.cli.main import main\n"
        "for command in json.loads(sys.argv[1]): assert main(['run', *command]) == 0"
    )
    said = run(tmp_path / "all.py", json.dumps(commands, default=str))
    assert "resumed epoch: 1, iter: 4" in said and said.count("coco/segm_mAP") >= 4
    assert (tmp_path / "confusion_matrix.png").exists()
