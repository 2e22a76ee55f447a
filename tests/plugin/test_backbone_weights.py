import pytest
import torch
from mmengine.runner import load_state_dict
from torch import nn

from swin_det import SwinBackbone
from tests.helpers import NARROW, assert_all_close
from tests.oracles import mmdet_swin


@pytest.fixture
def images():
    return torch.randn(1, 3, 50, 70)


@pytest.mark.parametrize("load", [nn.Module.load_state_dict, load_state_dict])
def test_mmdet_layout_inside_a_larger_model(load, images):
    theirs, ours = mmdet_swin(), SwinBackbone(**NARROW)
    weights = nn.ModuleDict(dict(backbone=theirs)).state_dict()
    names = list(weights)
    load(nn.ModuleDict(dict(backbone=ours)), weights, strict=True)
    assert_all_close(ours(images), theirs(images))
    assert list(weights) == names, "the caller's dict is left alone"


@pytest.mark.parametrize("argument", ["init_cfg", "pretrained"])
def test_pretrained_file(argument, images, tmp_path):
    theirs, path = mmdet_swin(), str(tmp_path / "swin.pth")
    torch.save(dict(state_dict=theirs.state_dict(prefix="backbone.")), path)
    value = path if argument == "pretrained" else dict(type="Pretrained", checkpoint=path)
    ours = SwinBackbone(**NARROW, **{argument: value})
    ours.init_weights()
    assert_all_close(ours(images), theirs(images))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(depths=(2, 2, 4, 2)), r"not in the file: stages\.2\.blocks\.2"),
        (dict(depths=(2, 2, 1, 2)), r"not in the model: stages\.2\.blocks\.1"),
        (dict(embed_dims=16), r"another shape: patch_embed\.proj\.weight"),
    ],
)
def test_weights_of_another_size_are_refused(changes, message, tmp_path):
    torch.save(mmdet_swin().state_dict(), tmp_path / "swin.pth")
    model = SwinBackbone(**NARROW | changes, pretrained=tmp_path / "swin.pth")
    with pytest.raises(ValueError, match=message):
        model.init_weights()


def test_weights_of_another_network_are_refused(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "other.pth")
    with pytest.raises(ValueError, match=r"other\.pth.*no Swin"):
        SwinBackbone(**NARROW, pretrained=tmp_path / "other.pth").init_weights()
