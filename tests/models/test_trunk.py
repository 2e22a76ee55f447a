import copy
import pickle
import subprocess
import sys
from math import ceil

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import (
    DEVICE,
    GRADIENT_TOLERANCE,
    assert_all_close,
    narrow_trunk,
    outputs_and_gradients,
)


def images(*shape):
    return torch.randn(shape, device=DEVICE)


@given(st.integers(1, 100), st.integers(1, 100))
@example(1, 1)
def test_sides_are_rounded_up_at_each_stride(height, width):
    outputs = narrow_trunk()(images(2, 3, height, width))
    assert [output.shape for output in outputs] == [
        (2, 2 * stride, ceil(height / stride), ceil(width / stride)) for stride in (4, 8, 16, 32)
    ]


@given(
    size=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    window=st.tuples(st.integers(2, 8), st.integers(2, 8)),
)
def test_default_equals_the_reference_with_rectangular_windows(size, window, like_a_large_input):
    batch = images(2, 3, *size)
    actual = outputs_and_gradients(narrow_trunk(window_size=window), batch)
    expected = outputs_and_gradients(narrow_trunk(window_size=window, attention="reference"), batch)
    assert_all_close(actual[0], expected[0])
    assert_all_close(actual[1], expected[1], GRADIENT_TOLERANCE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_call_changes_no_state(mode):
    model, large = narrow_trunk().eval(), images(1, 3, 130, 170)
    with mode():
        before = model(large)
        model(images(1, 3, 2, 1))
        assert_all_close(model(large), before, tolerance=0)


def test_training_after_inference_mode():
    model, batch = narrow_trunk(), images(1, 3, 37, 59)
    with torch.inference_mode():
        model(batch)
    expected = outputs_and_gradients(narrow_trunk(attention="reference"), batch)[1]
    assert_all_close(outputs_and_gradients(model, batch)[1], expected, GRADIENT_TOLERANCE)


def test_with_cp_repeats_the_random_draws():
    results = []
    for with_cp in (False, True):
        model = narrow_trunk(with_cp=with_cp, drop_path_rate=0.5, drop_rate=0.1, attn_drop_rate=0.1)
        torch.manual_seed(3)
        results.append(outputs_and_gradients(model, images(4, 3, 40, 33))[1])
    assert_all_close(*results)


def test_with_cp_trains_the_stage_after_a_frozen_one():
    """Reentrant checkpointing gives no gradients where the input needs none."""
    model = narrow_trunk(with_cp=True, frozen_stages=1)
    sum(output.square().sum() for output in model(images(1, 3, 40, 40))).backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    ("stages", "prefixes"),
    [
        (-1, ()),
        (0, ("patch_embed",)),
        (2, ("patch_embed", "stages.0", "stages.1", "norm0", "norm1")),
    ],
)
def test_frozen_from_construction(stages, prefixes):
    model = narrow_trunk(frozen_stages=stages)
    for name, parameter in model.named_parameters():
        assert parameter.requires_grad != name.startswith(prefixes), name
    for _ in range(2):
        for name, module in model.named_modules():
            if name.startswith(("patch_embed", "stages.")):
                assert module.training != name.startswith(prefixes), name
        model.eval().train()


def test_stochastic_depth_rises_linearly():
    blocks = [block for stage in narrow_trunk(drop_path_rate=0.7).stages for block in stage.blocks]
    assert [block.drop_path_rate for block in blocks] == pytest.approx([n / 10 for n in range(8)])


def test_stochastic_depth_skips_each_branch_for_whole_images():
    block = narrow_trunk(drop_path_rate=0.7).stages[1].blocks[0]  # at rate 0.2
    maps = images(1, 3, 3, 16).expand(4000, -1, -1, -1)
    untouched = (block(maps) == maps).flatten(1).all(1)
    assert untouched.float().mean().item() == pytest.approx(0.2**2, abs=0.01)
    with torch.no_grad():
        block.mlp.fc2.weight.zero_()  # both branches are now independent of the other's draw
        mean = block(maps).mean(0)
        assert_all_close([mean], [block.eval()(maps)[0]], tolerance=0.03)


def test_copies_compute_the_same():
    model, batch = narrow_trunk().eval(), images(1, 3, 30, 30)
    expected = model(batch)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_all_close(twin(batch), expected, tolerance=0)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (torch.zeros(1, 4, 8, 8), "4 channels.*in_channels=3"),
        (torch.zeros(3, 8, 8), r"\(3, 8, 8\)"),
        (torch.zeros(1, 3, 0, 8), "at least one pixel"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), "uint8"),
        ([torch.zeros(3, 8, 8)], "list"),
    ],
)
def test_bad_input_is_named(bad, message):
    with pytest.raises(ValueError, match=message):
        narrow_trunk()(bad)


@pytest.mark.slow
def test_needs_only_torch():
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['mmdet', 'mmcv', 'mmengine', 'torchvision']))\n"
        "from tests.helpers import *\n"
        "print(len(narrow_trunk()(torch.zeros(1, 3, 9, 9, device=DEVICE))))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "4\n"
