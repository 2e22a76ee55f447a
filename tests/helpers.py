"""Shared by all tests. Needs only torch."""

import gc
from copy import deepcopy
from functools import cache
from pathlib import Path

import pytest
import torch

from swin_det.constants import CONFIGS
from swin_det.models.spec import SwinSpec
from swin_det.models.trunk import SwinTrunk

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3
NARROW = dict(embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 2, 2, 4), drop_path_rate=0.0)


def one_and_sweep(first, *others):
    """Cases for `parametrize`, of which the suite runs the first, and `make sweep` the others."""
    rows = (case if isinstance(case, tuple) else (case,) for case in others)
    return [first, *(pytest.param(*row, marks=pytest.mark.sweep) for row in rows)]


def assert_close(actual, expected, tolerance=OUTPUT_TOLERANCE, name="tensor", scale_of_zero=0.0):
    """The largest error, relative to the largest expected value, or else to `scale_of_zero`."""
    assert actual.shape == expected.shape, name
    error = (actual.double().cpu() - expected.double().cpu()).abs().max()
    # Masked pairs weigh exp(-100), a subnormal number, which has no relative precision.
    largest = max(expected.abs().max().item() or scale_of_zero, torch.finfo(torch.float32).tiny)
    assert error <= tolerance * largest, f"{name} is off by {error:.3g} in {largest:.3g}"


def assert_all_close(actual, expected, tolerance=OUTPUT_TOLERANCE):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        pairs = {name: (actual[name], expected[name]) for name in expected}
    else:
        pairs = dict(enumerate(zip(actual, expected, strict=True)))
    assert pairs
    # Where terms cancel to exactly 0 on a CPU, a GPU's order of sums leaves their rounding.
    scale = max(each.abs().max().item() for _, each in pairs.values()) if DEVICE == "cuda" else 0
    for name, pair in pairs.items():
        assert_close(*pair, tolerance, name, scale)


@torch.no_grad()
def randomized(model, seed=0):
    """Fresh models have zero biases and unit norms, which hide faults in padding and ordering."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator).to(parameter)
        if parameter.ndim > 1 and name.endswith("weight"):
            parameter.copy_(noise * parameter[0].numel() ** -0.5)
        else:
            parameter.copy_(noise * 0.3 + name.endswith("weight"))
    return model


def narrow_trunk(**changes):
    options = NARROW | dict(strides=(4, 2, 2, 2), out_indices=(0, 1, 2, 3)) | changes
    return randomized(SwinTrunk(SwinSpec(**options))).to(DEVICE)


def weighted_sum(outputs):
    """A loss whose gradient differs from place to place, the same on every call."""
    generator = torch.Generator().manual_seed(1)
    return sum(
        (output * torch.randn(output.shape, generator=generator).to(output.device)).sum()
        for output in outputs
    )


def outputs_and_gradients(model, images):
    model.zero_grad()
    images = images.clone().requires_grad_()
    outputs = model(images)
    weighted_sum(outputs).backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return outputs, gradients | {"images": images.grad}


def speed_up_mmengine(set_attribute):
    """It lays a config out with yapf three times a run, asks the compilers for their versions, and
    reads a dozen files for each shipped config. Together they outlast a tiny run itself."""
    from mmengine.config import Config, config
    from mmengine.runner import runner

    read, read_once = Config.fromfile, cache(Config.fromfile)

    def fromfile(file, **options):
        is_shipped = Path(file).parent == CONFIGS
        return deepcopy(read_once(file, **options)) if is_shipped else read(file, **options)

    set_attribute(Config, "fromfile", staticmethod(fromfile))
    set_attribute(config, "FormatCode", lambda text, **_: (text, False))
    set_attribute(runner, "collect_env", dict)
    gc.freeze()
