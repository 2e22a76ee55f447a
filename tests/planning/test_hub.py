"""Detectors in transformers' layout, against transformers itself with seeded weights."""

import json
import shutil
import sys
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file

from benchmarks import published
from benchmarks.hub import FAMILIES, processor_for, seeded
from swin_det import Detector, InputError, evaluate, train
from swin_det.cli.main import main
from swin_det.config.classes import COCO_NAMES
from swin_det.errors import Stopped
from swin_det.planning.building import weights_outline
from swin_det.planning.saved import saved_config
from swin_det.planning.trained import read_detector
from swin_det.plugin.grounding import FoldedFusion
from swin_det.prompts import as_prompt
from swin_det.weights import zoo
from swin_det.weights.fitting import describe_mismatch
from tests.helpers import assert_all_close, randomized
from tests.label_files import Checked
from tests.predictions import results, run
from tests.runs import ON_CPU, assert_same_run, load, signal_at

from mmdet.models.utils.vlfuse_helper import BiMultiHeadAttention

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("without_report"),
    pytest.mark.filterwarnings("ignore:An image reached"),
]

SWIN = dict(embed_dim=8, depths=[2, 1, 2, 1], num_heads=[1, 2, 2, 4], window_size=5)
BERT = dict(
    model_type="bert",
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=24,
)
TEXT = dict(
    d_model=64,
    encoder_layers=2,
    decoder_layers=2,
    encoder_ffn_dim=48,
    decoder_ffn_dim=40,
    num_queries=20,
    max_text_len=24,
    encoder_attention_heads=4,
    decoder_n_points=2,
    text_config=BERT,
)
NARROW = {
    "mask2former": dict(
        feature_size=64,
        hidden_dim=64,
        mask_feature_size=32,
        encoder_layers=2,
        decoder_layers=4,
        encoder_feedforward_dim=48,
        dim_feedforward=40,
        num_attention_heads=4,
        num_queries=12,
        id2label=dict(enumerate(["disc", "cat", "dog"])),
    ),
    "grounding-dino": TEXT,
    "mm-grounding-dino": TEXT | dict(decoder_bbox_embed_share=False, decoder_cls_embed_share=False),
}
WORDS, TOKENS = ["cat", "reflective vest", "dog"], [[1], [3, 4], [6]]


def saved(family, folder, is_narrow, size):
    model = seeded(family, SWIN, **NARROW[family]) if is_narrow else seeded(family)
    processor = processor_for(family, size=size)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    @cache
    def folder_of(family):
        saved(
            family,
            folder := tmp_path_factory.mktemp(family),
            True,
            dict(longest_edge=96, shortest_edge=64),
        )
        return folder

    return folder_of


def photo(width=213, height=150):
    noise = np.random.default_rng(0).integers(256, size=(15, 21, 3), dtype=np.uint8)
    return Image.fromarray(noise).resize((width, height))


@torch.no_grad()
def boxes_of_transformers(model, processor, picture):
    outputs = model(**processor(picture, [WORDS], return_tensors="pt"))
    (every,) = processor.post_process_grounded_object_detection(
        outputs, threshold=0, target_sizes=[picture.size[::-1]]
    )
    by_class = torch.stack([outputs.logits[0].sigmoid()[:, tokens].mean(1) for tokens in TOKENS], 1)
    scores, best = by_class.flatten().topk(12)
    boxes = every["boxes"][best // 3].numpy().clip(0, picture.size * 2)
    return scores.numpy(), (best % 3).tolist(), boxes, None


@torch.no_grad()
def masks_of_transformers(model, processor, picture):
    """From its logits, as its own masks pass through 384x384."""
    outputs = model(**(inputs := processor(picture, return_tensors="pt")))
    by_class, logits = (
        outputs.class_queries_logits[0].softmax(1)[:, :-1],
        outputs.masks_queries_logits,
    )
    scores, best = by_class.flatten().topk(len(by_class))
    for size in (inputs.pixel_values.shape[2:], picture.size[::-1]):
        logits = F.interpolate(logits, size, mode="bilinear")
    masks = (logits := logits[0, best // by_class.shape[1]]) > 0
    scores = scores * (logits.sigmoid() * masks).sum((1, 2)) / (masks.sum((1, 2)) + 1e-6)
    order = scores.argsort(descending=True)[:8]
    return (
        scores[order].numpy(),
        (best % by_class.shape[1])[order].tolist(),
        None,
        masks[order].numpy(),
    )


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_narrow", [True, False], ids=["narrow", "full"])
def test_the_objects_are_those_of_transformers(is_narrow, family, tmp_path):
    if family != "mask2former":
        # Earlier releases misnumber the words' positions, and cut their sines to integers.
        pytest.importorskip("transformers", minversion="5.23")
    size = dict(longest_edge=333, shortest_edge=250)
    if is_narrow:
        size = (
            dict(height=96, width=128)
            if family == "mask2former"
            else dict(longest_edge=120, shortest_edge=100)
        )
    model, processor = saved(family, tmp_path / "model", is_narrow, size)
    has_masks = family == "mask2former"
    detector = Detector.load(tmp_path / "model", prompt=None if has_masks else WORDS)
    shutil.rmtree(tmp_path / "model")
    for picture in [photo(), photo(90, 131)][: 1 + is_narrow]:
        oracle = masks_of_transformers if has_masks else boxes_of_transformers
        scores, labels, boxes, masks = oracle(model, processor, picture)
        assert 0.01 < scores[-1] < scores[0] < 0.9999
        for least in (0, float(scores[-1]) - 1e-4):  # a threshold spares some of the work
            found = detector.predict(picture, score=least)[: len(scores)]
            np.testing.assert_allclose(found.scores, scores, atol=1e-4)
            for row, label in enumerate(labels):  # rounding may swap two that score alike
                is_same = (abs(found.scores - scores[row]) < 1e-4) & (found.labels == label)
                if has_masks:
                    assert (
                        masks[row].any()
                        and (found.masks[is_same] != masks[row]).mean((1, 2)).min() < 1e-3
                    )
                else:
                    assert abs(found.boxes[is_same] - boxes[row]).max(1).min() < 0.02


@pytest.mark.parametrize("name", ["grounding-dino-tiny", "mask2former-swin-tiny-coco-panoptic"])
def test_the_real_files_tensors_all_have_a_place(name, real_data, tmp_path):
    shutil.copytree(real_data / "hub" / name, folder := tmp_path / name)
    rows = [line.split() for line in (folder / "tensors.txt").read_text().splitlines()]
    save_file(
        {
            key: torch.zeros(*map(int, shape.split("x")), dtype=torch.uint8)
            for key, _, shape in rows
        },
        folder / "model.safetensors",
    )
    if not (folder / "config.json").exists():
        names = ["aeroplane" if name == "airplane" else name for name in COCO_NAMES] + ["sky"] * 53
        settings = dict(
            backbone_config=dict(out_indices=[1, 2, 3, 4]), id2label=dict(enumerate(names))
        )
        (folder / "config.json").write_text(json.dumps(dict(settings, model_type="mask2former")))
    checkpoint = read_detector(folder)
    assert checkpoint.classes == (COCO_NAMES if "panoptic" in name else None)
    assert (
        describe_mismatch(weights_outline(saved_config(checkpoint).model, 80), checkpoint.weights)
        == ""
    )


def test_the_folded_fusion_and_its_gradients_are_mmdets():
    theirs = randomized(BiMultiHeadAttention(12, 10, 24, 4, dropout=0)).double()
    (ours := FoldedFusion(12, 10, 24, 4, dropout=0).double()).load_state_dict(theirs.state_dict())
    inputs = [
        torch.randn(shape, dtype=torch.double, requires_grad=True)
        for shape in ((2, 30, 12), (2, 5, 10))
    ]
    found = []
    for layer in (ours, theirs):
        outputs = layer(*inputs, torch.arange(30) >= torch.tensor([[30], [21]]))
        loss = sum(each.square().sum() for each in outputs)
        found.append([*outputs, *torch.autograd.grad(loss, [*inputs, *layer.parameters()])])
    assert_all_close(*found, 1e-9)


def test_prompts_in_each_form():
    expected = (("cat", ""), ("vest", "reflective vest"))
    for given in (
        " cat , vest = reflective vest,",
        ["cat", "vest=reflective vest"],
        dict(expected),
    ):
        assert as_prompt(given) == expected
    for wrong in ("", "=words", "cat, cat=kitten", [1], 7):
        with pytest.raises(InputError, match="prompt"):
            as_prompt(wrong)


def test_each_call_may_have_its_own_prompt(narrow, trained):
    detector, calls = Detector.load(narrow("grounding-dino")), []
    with pytest.raises(InputError, match="Give --prompt"):
        detector.predict(photo())
    detector.model.language_model.bert.register_forward_hook(lambda *_: calls.append(1))
    named, plain, other = (
        detector.predict(photo(), score=0, prompt=p) for p in ("a=cat, b=dog", "cat, dog", "bus")
    )
    assert (
        len(calls) == 2
        and set(named.class_names) <= {"a", "b"}
        and set(other.class_names) == {"bus"}
    )
    assert named.scores.tolist() == plain.scores.tolist() != other.scores.tolist()
    assert len(detector.predict(photo(), score=0, prompt="cat", tta=True, tile=128)) > 0
    for prompt, cause in {"cat, \N{CAT}": "cannot spell", "very " * 30: "30 tokens"}.items():
        with pytest.raises(InputError, match=cause):
            detector.predict(photo(), prompt=prompt)
    with pytest.raises(InputError, match="has fixed classes"):
        Detector.load(trained[0] / "best.pth", prompt="cat")


def test_a_long_prompt_is_not_cut_short(narrow):
    detector = Detector.load(narrow("mm-grounding-dino"))
    names = [*COCO_NAMES[:9], "cat", "dog", "horse", "sheep", "cow"]  # a caption holds 11 words
    whole, *parts = (
        detector.predict(photo(), score=0, prompt=p) for p in (names, names[:11], names[11:])
    )
    pairs = [
        pair for part in parts for pair in zip(part.scores.tolist(), part.class_names, strict=True)
    ]
    assert (
        list(zip(whole.scores.tolist(), whole.class_names, strict=True))
        == sorted(pairs, reverse=True)[:20]
    )


def test_labelling_and_scoring_with_no_training(narrow, shapes, tmp_path, capsys, monkeypatch):
    folder, prompt = narrow("grounding-dino"), "disc=round thing, triangle"
    assert (
        run(
            folder,
            shapes / "val",
            "--out",
            tmp_path,
            "--prompt",
            prompt,
            "--save",
            "labelme",
            "--score",
            0.05,
        )
        == 0
    )
    assert {record["category_name"] for record in results(tmp_path)} <= {"disc", "triangle"}
    assert Checked(tmp_path / "labelme").objects == [len(results(tmp_path))]
    for options in ({}, dict(prompt=prompt), dict(prompt=prompt, out=tmp_path / "in_runner.pkl")):
        evaluate(folder, data=shapes, work_dir=tmp_path / "test", **options)
        found = json.loads((tmp_path / "test/detections.json").read_text())
        assert len(found) == 5 * 20
    assert "Prompt: disc=round thing, triangle." in capsys.readouterr().err
    for family in FAMILIES[:2]:
        assert main(["info", str(narrow(family)), "--image-size", "64", "64"]) == 0
        assert main(["export", str(narrow(family)), str(tmp_path / "a.onnx")]) == 2
    said = capsys.readouterr().err
    assert "(in Mask2Former) cannot be" in said and "GroundingDINO) cannot be" in said
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert run(folder, shapes / "val", "--out", tmp_path, "--prompt", "cat") == 2
    assert (
        capsys.readouterr().err
        == 'swin-det: error: transformers is missing: pip install "swin-det[text]"\n'
    )
    assert len(Detector.load(narrow("mask2former")).predict(photo(), score=0)) == 12


def test_a_setting_that_is_not_built_is_named(narrow, tmp_path):
    shutil.copytree(narrow("mask2former"), tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | dict(pre_norm=True)))
    with pytest.raises(InputError, match="it has pre_norm=True, and only False"):
        Detector.load(tmp_path)


@ON_CPU
@pytest.mark.parametrize(
    ("recipe", "family", "flags"),
    [
        (
            zoo.MASK2FORMER_RECIPE,
            "mask2former",
            dict(cfg_options={"model.train_cfg.num_points": 64}),
        ),
        (zoo.GROUNDING_DINO_RECIPE, "mm-grounding-dino", dict(prompt="disc=round thing", tile=96)),
    ],
)
def test_a_recipe_takes_over_its_start_and_resumes_exactly(
    recipe, family, flags, narrow, shapes, tmp_path, monkeypatch
):
    loaders = {
        f"{phase}_dataloader.{key}": value
        for phase in ("train", "val")
        for key, value in dict(num_workers=0, persistent_workers=False).items()
    }
    options = dict(
        flags,
        data=shapes,
        epochs=1,
        batch_size=3,
        seed=0,
        cfg_options=flags.get("cfg_options", {}) | loaders,
    )
    scores = train(recipe, start_from=narrow(family), work_dir=tmp_path / "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_at(patch, "before_train_iter", 1)
        train(recipe, start_from=narrow(family), work_dir=tmp_path / "run", **options)
    train(recipe, resume=True, work_dir=tmp_path / "run", **options | dict(prompt=None))
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")

    before, after = read_detector(narrow(family)).weights, load(tmp_path / "run")["state_dict"]
    changes = [
        (after[k] - v).abs().max()
        for k, v in before.items()
        if v.shape == after[k].shape and "cls_embed" not in k
    ]
    assert before.keys() == after.keys() and 0 < max(changes) < 1e-3
    best = tmp_path / "run/best.pth"
    for config in (None, recipe):
        assert evaluate(config, best, data=shapes, work_dir=tmp_path / "test") == scores
    assert evaluate(best, data=shapes, tta=True, work_dir=tmp_path / "tta").keys() == scores.keys()
    with pytest.raises(InputError, match=f"Train {recipe} from it"):
        train("demo", data=shapes, start_from=narrow(family), work_dir=tmp_path / "other")


def test_names_on_the_hub_and_the_published_check(narrow, real_data, tmp_path, monkeypatch, capsys):
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    revisions = set()

    def download(repository, name, revision):
        if repository != "IDEA-Research/grounding-dino-tiny":
            raise LocalEntryNotFoundError("offline")
        revisions.add(revision)
        if not (file := narrow("grounding-dino") / name).exists():
            raise EntryNotFoundError(name)
        return file

    monkeypatch.setattr("swin_det.weights.sources.hf_hub_download", download)
    monkeypatch.setattr(
        "swin_det.planning.hub._USUAL_SIZE", dict(longest_edge=96, shortest_edge=64)
    )
    monkeypatch.chdir(tmp_path)
    for data, verdict in {
        "absent": "loads and runs",
        real_data / "tiny_coco": "box AP 0.0 (authors: 48.4)",
    }.items():
        monkeypatch.setattr(sys, "argv", ["check", "hf://IDEA*", "--data", str(data)])
        assert published.main() == 0
        said = capsys.readouterr().out
        assert f"dino-tiny: {verdict}" in said and "dino-base: could not be fetched" in said
    assert revisions == {"a2bb814dd30d776dcf7e30523b00659f4f141c71"}
