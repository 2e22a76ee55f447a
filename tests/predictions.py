"""Run `predict`, and compare what it finds."""

import json

import numpy as np

from swin_det.cli.main import main


def run(checkpoint, *arguments):
    return main(["predict", *map(str, (checkpoint, *arguments))])


def results(folder):
    return json.loads((folder / "results.json").read_text())


def assert_same(found, expected):
    assert found.class_names == expected.class_names != []
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-2)
    assert (found.masks != expected.masks).mean() < 1e-4
