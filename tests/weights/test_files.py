import pickle
import shutil
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmengine.logging import HistoryBuffer
from safetensors.torch import save_file

from swin_det.errors import InputError, RunError
from swin_det.files import replacing
from swin_det.weights.checkpoint import read_checkpoint, write_checkpoint
from swin_det.weights.safe_loading import Unread


def test_written_checkpoints_are_plain(tmp_path):
    meta = dict(score=np.float64(0.5), sizes=np.arange(2), folder=Path("a"), classes=("é",))
    write_checkpoint(dict(state_dict=dict(w=torch.ones(1)), meta=meta), tmp_path / "a.pth")
    assert torch.load(tmp_path / "a.pth", weights_only=True) == dict(
        format_version=3,
        state_dict=dict(w=torch.ones(1)),
        meta=dict(score=0.5, sizes=[0, 1], folder="a", classes=("é",)),
    )


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "last.pth"
    path.write_bytes(b"old")
    with pytest.raises(RunError, match="disk full"), replacing(path) as file:
        file.write(b"half")
        raise OSError("disk full")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"last.pth": b"old"}


@pytest.mark.parametrize(("name", "save"), [("a.pth", torch.save), ("a.safetensors", save_file)])
def test_whole_and_truncated_files(name, save, tmp_path):
    path = tmp_path / name
    save({"module.w": torch.ones(1000)}, path)
    assert read_checkpoint(path).weights["w"].sum() == 1000
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match="cut short"):
        read_checkpoint(path)


class Call:
    def __init__(self, function, *arguments):
        self.__reduce_ex__ = lambda protocol: (function, arguments)


def test_no_code_runs_from_a_file(tmp_path):
    path, marker = tmp_path / "a.pth", tmp_path / "ran"
    torch.save(dict(state_dict={}, log=Call(shutil.copy, str(path), str(marker))), path)
    assert isinstance(read_checkpoint(path).extras["log"], Unread)
    with pytest.raises(pickle.UnpicklingError):  # torch is as strict as before
        torch.load(path)

    torch.save(dict(state_dict={}, meta=Call(Path.touch, marker)), path)
    with pytest.raises(InputError, match="could run code"):
        read_checkpoint(path)
    assert not marker.exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_gives_up_weights_and_classes(zipped, tmp_path, monkeypatch):
    contents = dict(
        state_dict=dict(w=torch.ones(1)),
        meta=ConfigDict(dataset_meta=dict(classes=("cat",)), score=np.float64(1)),
        message_hub=dict(log_scalars=dict(loss=HistoryBuffer([1.0], [1]))),
        args=Namespace(rate=0.1),
    )
    torch.save(contents, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    monkeypatch.setattr(torch, "load", load := Mock(wraps=torch.load))
    checkpoint = read_checkpoint(tmp_path / "a.pth")
    assert load.call_count == 1
    assert (checkpoint.weights, checkpoint.classes) == (dict(w=torch.ones(1)), ("cat",))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (dict(format_version=99, state_dict={}), "Upgrade"),
        ([1, 2], "holds a list"),
        (dict(epoch=3), "no weights"),
        (torch.nn.Linear(1, 1), "pickled object"),
    ],
)
def test_other_contents_are_named(contents, message, tmp_path):
    torch.save(contents, tmp_path / "a.pth")
    with pytest.raises(InputError, match=message):
        read_checkpoint(tmp_path / "a.pth")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_from_detectron2_is_named(protocol, tmp_path):
    contents = dict(model={"backbone.bottom_up.norm0.weight": np.ones(4)}, __author__="zoo")
    (tmp_path / "model_final.pkl").write_bytes(pickle.dumps(contents, protocol))
    with pytest.raises(InputError, match=r"detectron2's published \.pkl files.* do not load"):
        read_checkpoint(tmp_path / "model_final.pkl")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_file_may_end_in_pkl(zipped, tmp_path):
    torch.save(dict(w=torch.ones(1)), tmp_path / "a.pkl", _use_new_zipfile_serialization=zipped)
    assert read_checkpoint(tmp_path / "a.pkl").weights == dict(w=torch.ones(1))


def test_a_flipped_bit_is_refused(tmp_path):
    torch.save(dict(w=torch.ones(1000)), path := tmp_path / "a.pth")
    data = bytearray(path.read_bytes())
    data[data.index(b"\x00\x00\x80\x3f" * 8) + 400] ^= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"a\.pth is damaged.*checksum"):
        read_checkpoint(path)
