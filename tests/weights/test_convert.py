import pytest
import torch
from mmengine import ConfigDict
from mmengine.logging import HistoryBuffer

from swin_det import SwinBackbone
from swin_det.cli.main import main
from swin_det.commands.convert import convert
from swin_det.errors import InputError
from swin_det.weights.checkpoint import read_checkpoint
from tests import peer_models as peers
from tests.helpers import NARROW, assert_all_close, randomized
from tests.oracles import mmdet_swin

from mmdet.models.backbones import SwinTransformer


def sources():
    ours = randomized(SwinBackbone(**NARROW, ape=True, pretrain_img_size=(32, 48)))
    heads = {"roi_head.bbox_head.fc_cls.weight": torch.randn(2, 3)}
    return {
        "backbone": ours.state_dict(),
        "detector": dict(state_dict=ours.state_dict(prefix="backbone.") | heads),
        "classifier": peers.timm_classifier().state_dict(),
    }


@pytest.mark.parametrize("kind", ["backbone", "detector", "classifier"])
@pytest.mark.parametrize("through", ["mmdet", "official"])
def test_round_trips_are_exact(kind, through, tmp_path):
    source, start, middle, end = (tmp_path / f"{number}.pth" for number in range(4))
    torch.save(contents := sources()[kind], source)
    convert(source, start)
    convert(start, middle, through)
    convert(middle, end)
    before, after = (torch.load(path, weights_only=True)["state_dict"] for path in (start, end))
    assert_all_close(after, before, tolerance=0)
    if kind != "classifier":
        assert_all_close(after, contents.get("state_dict", contents), tolerance=0)
    assert len(after) == len(contents.get("state_dict", contents))


@pytest.mark.parametrize("to", ["mmdet", "official"])
def test_mmdet_loads_what_we_write(to, tmp_path):
    """mmdet reads the official layout too, with its own converter."""
    ours, images = randomized(SwinBackbone(**NARROW)), torch.randn(1, 3, 50, 70)
    torch.save(ours.state_dict(), tmp_path / "ours.pth")
    assert main(["convert", str(tmp_path / "ours.pth"), str(tmp_path / "b.pth"), "--to", to]) == 0
    init_cfg = ConfigDict(type="Pretrained", checkpoint=str(tmp_path / "b.pth"))
    theirs = SwinTransformer(**NARROW, convert_weights=to == "official", init_cfg=init_cfg)
    theirs.init_weights()
    assert_all_close(theirs(images), ours(images))


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
def test_mmdets_own_file_comes_back_whole(suffix, tmp_path):
    weights = mmdet_swin().state_dict(prefix="backbone.") | {"neck.weight": torch.ones(1)}
    torch.save(dict(state_dict=weights), tmp_path / "a.pth")
    convert(tmp_path / "a.pth", tmp_path / f"b{suffix}")
    convert(tmp_path / f"b{suffix}", tmp_path / "c.pth", "mmdet")
    assert_all_close(torch.load(tmp_path / "c.pth")["state_dict"], weights, tolerance=0)


def test_class_names_travel_and_logs_do_not(tmp_path):
    meta = dict(CLASSES=("cat", "dog"), log=HistoryBuffer([1.0], [1]))
    torch.save(sources()["detector"] | dict(meta=meta), tmp_path / "a.pth")
    convert(tmp_path / "a.pth", tmp_path / "b.pth", "mmdet")
    assert torch.load(tmp_path / "b.pth")["meta"]["dataset_meta"]["classes"] == ("cat", "dog")
    assert read_checkpoint(tmp_path / "b.pth").classes == ("cat", "dog")


def test_never_overwrites(tmp_path):
    torch.save(sources()["backbone"], tmp_path / "a.pth")
    with pytest.raises(InputError, match="exists"):
        convert(tmp_path / "a.pth", tmp_path / "a.pth", "mmdet")
