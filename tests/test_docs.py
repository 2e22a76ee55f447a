"""The manual's examples run, and what it says of the code is true. `make docs` checks its links."""

import inspect
import pickle
import re
from argparse import SUPPRESS
from collections import Counter
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

import swin_det
from swin_det.cli.main import build_parser
from swin_det.weights.checkpoint import read_checkpoint
from swin_det.weights.zoo import AUTHORS, ON_HUB, published_detectors
from tests.manual import PAGES, ROOT, commands, for_each_version, public, versions_of

METHODS = "Detector.load Detector.predict Detector.predict_each Detections.draw Detections.of"
FORWARDS = "SwinBackbone.forward SwinClassifier.forward SinePositionEmbedding.forward"
WITHOUT_ARGUMENTS = ("InputError", "RunError", "Detector")  # users do not build these


@pytest.mark.slow
@for_each_version("backbone.md")
def test_the_backbone_in_plain_torch(page):
    exec(page["python"][0], names := {})
    assert names["model"].backbone.patch_embed.proj.weight.grad.any()


@for_each_version("weights.md")
def test_converting_a_pickle(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model_final.pkl").write_bytes(pickle.dumps(dict(model=dict(w=np.arange(3.0)))))
    exec(page["python"][0], {})
    assert read_checkpoint("model_final.pth").weights["w"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "page", [each for page in PAGES for each in versions_of(page.relative_to(ROOT).as_posix())]
)
def test_commands_have_real_flags(page):
    for arguments in commands(page):
        if not any(word.startswith("[") for word in arguments):  # a synopsis
            assert build_parser().parse_args(arguments).command == arguments[0]


@pytest.mark.parametrize("name", swin_det.__all__)
def test_each_public_name_is_in_the_reference_with_an_example(name):
    reference = (ROOT / "docs/reference/python.rst").read_text()
    assert re.search(rf"^\.\. auto\w+:: {name}\b", reference, re.MULTILINE)
    assert ">>> " in getattr(swin_det, name).__doc__


@pytest.mark.parametrize(
    "name",
    [*sorted({*swin_det.__all__} - {*WITHOUT_ARGUMENTS}), *METHODS.split(), *FORWARDS.split()],
)
def test_each_argument_is_described(name):
    described = public(name)
    section = re.search(
        r"^(Args|Attributes):\n(.*?)(\n\n|\Z)", inspect.getdoc(described), re.M | re.S
    )
    names = [each for each in inspect.signature(described).parameters if each[0] != "_"]
    assert re.findall(r"^    \**(\w+): ", section[2], re.M) == [n for n in names if n != "self"]


def test_each_flag_is_described():
    (subcommands,) = build_parser()._subparsers._group_actions
    flags = [(name, f) for name, parser in subcommands.choices.items() for f in parser._actions]
    assert [(name, flag.dest) for name, flag in flags if not flag.help] == []
    assert {flag.dest for _, flag in flags if flag.help == SUPPRESS} == {"local_rank"}


def test_the_files_that_the_contributors_page_follows_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/development.md").read_text())
    absent = [p for p in paths if not ((ROOT / p).exists() or (ROOT / "swin_det" / p).exists())]
    assert paths and not absent


def test_the_hosts_of_the_published_detectors():
    urls = [urlsplit(each.url) for each in published_detectors() if each not in (*AUTHORS, *ON_HUB)]
    hosts, page = Counter(url.netloc for url in urls), (ROOT / "docs/configs.md").read_text()
    assert f"{hosts.pop('download.openmmlab.com')} depend on `download.openmmlab.com`" in page
    assert f"{hosts.pop('github.com')} on personal GitHub accounts" in page
    assert f"lists {len(published_detectors())} detectors" in page
    assert not hosts


def test_the_written_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) < 14_000
