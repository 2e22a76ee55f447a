"""`swin-det compare`, on folders whose scores are made without a model."""

import csv
import json
import re
import subprocess
import sys
from dataclasses import replace
from html import unescape

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from swin_det.cli.main import main
from swin_det.evaluation.bootstrap import resample
from swin_det.evaluation.score_card import Cost, RunFacts, ScoreCard
from swin_det.reporting.text_formats import latex_table, markdown_table
from tests.scenes import evaluated, scenes

AWKWARD = r"=50% a_b|c & <i>$x$ \input{y}"


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(name, jitter=0.08, seed=0, images=20, kinds=("bbox",), labels=None, **settings):
        truth, found = scenes(0, images, jitter=jitter)
        evaluation = evaluated(replace(truth, instances=truth.instances[:labels]), found, kinds)
        by_class = {kind: {AWKWARD: jitter, "b": 0.5, "unlabelled": None} for kind in kinds}
        card = ScoreCard(
            f"{images} images",
            resample(evaluation),
            by_class,
            RunFacts(seed, settings, Cost(2e6, 3e9)),
        )
        card.write(tmp_path / name / "scores.json")
        return evaluation.metrics["bbox_mAP"]

    return make


def compared(capsys, *arguments):
    assert main(["compare", *arguments]) == 0
    return capsys.readouterr().out


def test_seeds_are_one_row_and_differences_are_paired(make_run, capsys):
    aps = [make_run("a0", lr=1), make_run("b", 0.095, lr=2), make_run("a1", 0.082, seed=1, lr=1)]
    first, second = json.loads(compared(capsys, "a0", "b/", "a1", "--json"))
    assert (first["name"], first["seeds"], second["name"]) == ("a0, a1", [0, 1], "b")
    assert first["box_ap"] == pytest.approx(np.mean(aps[::2]))
    assert first["box_sd"] == pytest.approx(np.std(aps[::2], ddof=1)) and second["box_sd"] is None
    assert "box_difference" not in first and second["mask_ap"] is None
    assert second["box_difference"] == pytest.approx(aps[1] - first["box_ap"])
    # The two intervals overlap, and yet the pairing shows that the difference is real.
    assert second["box_interval"][1] > first["box_interval"][0]
    assert second["box_difference_interval"][1] < 0
    assert (first["settings"], second["settings"]) == (dict(lr=1), dict(lr=2))


def test_a_run_does_not_differ_from_itself(make_run, capsys):
    make_run("a", kinds=("bbox", "segm"))
    _, again = json.loads(compared(capsys, "a", "a", "--json"))
    assert again["mask_difference"] == 0 and again["mask_difference_interval"] == [0, 0]


def test_every_form_has_the_figures_and_keeps_names_as_text(make_run, capsys):
    ap = make_run("[a]", kinds=("bbox", "segm"), note=AWKWARD)
    make_run("b", 0.1, note=["x", 1])
    text = compared(capsys, "[a]", "b")
    assert f"{ap:.3f} [" in text and "2.0M" in text and text.count(AWKWARD) == 3

    page = MarkdownIt().enable("table").render(compared(capsys, "[a]", "b", "--format=markdown"))
    assert page.count("<table>") == 4 and "<i>" not in page and unescape(page).count(AWKWARD) == 3

    latex = compared(capsys, "[a]", "b", "--format=latex")
    assert latex.count(r"=50\% a\_b\textbar{}c \& \textless{}i\textgreater{}\$x\$") == 3
    assert rf"{{}}[a] & {ap:.3f}" in latex and r"\input" not in latex

    one, two = csv.DictReader(compared(capsys, "[a]", "b", "--format=csv").splitlines())
    assert float(one["box_ap"]) == ap and one["note"] == f"'{AWKWARD}"
    assert float(two["box_difference_interval_low"]) < 0 and two[f"box_ap/{AWKWARD}"] == "0.1"


@given(st.text("ab \\`*_[]()!|<>&~#$;:/", min_size=1).map(str.strip))
def test_any_text_survives_markdown_and_latex(text):
    page = MarkdownIt().enable(["table", "strikethrough"]).render(markdown_table([["h"], [text]]))
    cell = re.search("<td>(.*)</td>", page)[1]
    assert "<" not in cell and unescape(cell) == text
    row = latex_table([["h"], [text]]).splitlines()[4].removesuffix(r" \\")
    assert not set(re.sub(r"\\[#$%&_{}]|\\text[a-z]+\{\}|\{\}", "", row)) & set("\\#$%&_{}~^<>|")


def test_settings_past_the_limit_are_counted(make_run, capsys):
    make_run("a")
    make_run("b", **{f"key_{n}": n for n in range(23)})
    assert "3 more settings differ" in compared(capsys, "a", "b")


def test_other_images_are_refused_and_other_labels_named(make_run, capsys):
    make_run("a"), make_run("b", images=19), make_run("c", seed=1, labels=-1)
    assert main(["compare", "a", "b"]) == 2
    assert "different images: 20 images, and 19 images" in capsys.readouterr().err
    assert main(["compare", "a", "c", "--json"]) == 0
    said = capsys.readouterr()
    assert "different labels" in said.err and len(json.loads(said.out)) == 2


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "no scores.json and no checkpoint"),
        ("{", "not JSON"),
        ("[]", "is damaged"),
        ('{"format_version": 1, "ap": {"bbox": {"value": 1, "resampled": [1]}}}', "is damaged"),
        ('{"format_version": 2}', "Upgrade swin_det"),
    ],
)
def test_a_folder_without_sound_scores(contents, cause, tmp_path, capsys):
    if contents:
        (tmp_path / "scores.json").write_text(contents)
    assert main(["compare", str(tmp_path)]) == 2
    assert cause in capsys.readouterr().err


def test_it_imports_no_torch(make_run):
    make_run("a")
    program = "import sys; from swin_det.cli.main import main; assert main(['compare', 'a']) == 0; "
    program += "assert not {'torch', 'mmengine', 'cv2', 'matplotlib'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
