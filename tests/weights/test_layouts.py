"""Each layout, by building its model and comparing outputs."""

import pytest
import torch
import transformers
from torch import nn

from swin_det import SwinBackbone, SwinClassifier
from tests import peer_models as peers
from tests.helpers import NARROW, assert_all_close, assert_close
from tests.oracles import HUB_TINY, mmdet_swin
from tests.peer_models import CLASSES, prefixed

HEAD = {"neck.conv.weight": torch.ones(1)}


@pytest.fixture
def images():
    return torch.randn(2, 3, 224, 224)  # the one size at which all these models agree


def classifier_files(name):
    """What would be saved, and a function from images to logits."""
    if name == "transformers":
        model = peers.transformers_model(
            transformers.SwinForImageClassification, num_labels=CLASSES
        )
        return model.state_dict(), lambda images: model(images).logits
    if name == "official":
        weights, model = peers.official_classifier()
        return dict(model=weights, epoch=299), model
    model = peers.timm_classifier() if name == "timm" else peers.torchvision_classifier()
    return model.state_dict(), model


@pytest.mark.parametrize("name", ["official", "timm", "torchvision", "transformers"])
def test_classifiers(name, images, tmp_path):
    contents, logits = classifier_files(name)
    torch.save(contents, tmp_path / "a.pth")
    ours = SwinClassifier(CLASSES, **NARROW, pretrained=tmp_path / "a.pth")
    assert_close(ours(images), logits(images))

    # As backbone weights, by either route, with the classifier's last norm left out
    from_file = SwinBackbone(**NARROW, pretrained=tmp_path / "a.pth")
    from_file.init_weights()
    from_dict = SwinBackbone(**NARROW)
    from_dict.load_state_dict(contents.get("model", contents))
    for backbone in (from_file, from_dict):
        assert_all_close(backbone.stages.state_dict(), ours.stages.state_dict(), tolerance=0)
        assert (backbone.norm3.weight == 1).all()


def backbone_files(name):
    if name == "transformers":
        model = peers.transformers_model(transformers.SwinBackbone, out_indices=[1, 2, 3, 4])
        return model.state_dict(), lambda images: model(images).feature_maps
    if name == "mmdet":
        model = mmdet_swin()
        return dict(state_dict=model.state_dict(prefix="module.backbone.") | HEAD), model
    weights, model = peers.official_backbone()
    key, prefix = {
        "official detector": ("state_dict", "backbone."),
        "detectron2": ("model", "backbone.bottom_up."),
        "SimMIM": ("model", "encoder."),
    }[name]
    return {key: prefixed(weights | {"mask_token": torch.ones(1)}, prefix) | HEAD}, model


@pytest.mark.parametrize(
    "name", ["official detector", "detectron2", "SimMIM", "mmdet", "transformers"]
)
def test_backbones(name, tmp_path):
    contents, features = backbone_files(name)
    torch.save(contents, tmp_path / "a.pth")
    from_file, from_dict = (
        SwinBackbone(**NARROW, pretrained=tmp_path / "a.pth"),
        SwinBackbone(**NARROW),
    )
    from_file.init_weights()
    from_dict.load_state_dict(contents.get("state_dict") or contents.get("model") or contents)
    images = torch.randn(1, 3, 61, 90)
    for backbone in (from_file, from_dict):
        assert_all_close(backbone(images), features(images))


def test_a_folder_saved_by_transformers(images, tmp_path):
    model = peers.transformers_model(transformers.SwinBackbone, out_indices=[2, 4])
    model.save_pretrained(tmp_path)
    ours = SwinBackbone(**NARROW, out_indices=(1, 3), pretrained=tmp_path)
    ours.init_weights()
    assert_all_close(ours(images), model(images).feature_maps)


def test_mmpretrain_calls_its_classifiers_norm_norm3(tmp_path):
    trunk, head = mmdet_swin(out_indices=(3,)), nn.Linear(64, CLASSES)
    weights = trunk.state_dict(prefix="backbone.") | head.state_dict(prefix="head.fc.")
    torch.save(dict(state_dict=weights), tmp_path / "a.pth")
    large = torch.randn(1, 3, 256, 256)  # so that the last stage shifts in both
    ours = SwinClassifier(CLASSES, **NARROW, pretrained=tmp_path / "a.pth")
    assert_close(ours(large), head(trunk(large)[0].mean((2, 3))))
    backbone = SwinBackbone(**NARROW, pretrained=tmp_path / "a.pth")
    backbone.init_weights()
    assert (backbone.norm3.weight == 1).all()


@torch.no_grad()
def test_the_real_classifier(images):
    theirs = transformers.SwinForImageClassification.from_pretrained(HUB_TINY).eval()
    assert_close(
        SwinClassifier(pretrained=f"hf://{HUB_TINY}").eval()(images), theirs(images).logits
    )


def test_a_classifier_of_other_classes_gets_a_fresh_head(images, tmp_path):
    torch.save(peers.timm_classifier().state_dict(), tmp_path / "a.pth")
    assert SwinClassifier(2, **NARROW, pretrained=tmp_path / "a.pth")(images).shape == (2, 2)
