"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
from mmengine import Config

from tests.detectors import build_detector, labelled_batch
from tests.manual import ROOT, examples


@pytest.mark.parametrize("page", ["backbone.md", "architecture.md"])
@pytest.mark.slow
def test_programs(page):
    assert examples(page)
    for program in examples(page):
        exec(program, {})


@pytest.mark.slow
def test_own_head(tmp_path):
    config, _, program = examples("own_head.md")
    (tmp_path / "example.py").write_text(config)
    detector = build_detector(Config.fromfile(tmp_path / "example.py").model)
    detector.init_weights()
    losses = detector(**detector.data_preprocessor(labelled_batch(), True), mode="loss")
    assert detector.parse_losses(losses)[0].isfinite()

    exec(program, names := {})
    assert names["model"].backbone.patch_embed.proj.weight.grad.any()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
