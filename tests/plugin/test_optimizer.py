"""`MuonAdamW` against torch's AdamW and Muon, and against the singular value decomposition."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from swin_det.plugin.optimizer import MuonAdamW, orthogonalized

NO_KERNELS = [(8,), (8, 12), (8, 12, 1, 1), (8, 3, 4, 4), (8, 1, 3, 3)]


def weights_of(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def step_alike(*optimizers, steps=4):
    """Give the weights of all the optimizers the same gradients, in whatever shape they have."""
    for _ in range(steps):
        for same in zip(*(each.param_groups[0]["params"] for each in optimizers), strict=True):
            gradient = torch.randn_like(same[0])
            for weight in same:
                weight.grad = gradient.reshape_as(weight).clone()
        for each in optimizers:
            each.step()


@given(st.integers(1, 96), st.integers(1, 864), st.integers(1, 96), st.sampled_from([1e-2, 1, 1e4]))
def test_only_the_singular_values_change(rows, columns, rank, scale):
    """A step with few objects has a gradient of low rank, which must not blow up."""
    matrix = torch.randn(rows, rank) @ torch.randn(rank, columns) * scale
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / (values.norm() + 1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    error = orthogonalized(torch.stack([matrix, matrix.flip(0) * 9]))[0] - (left * values) @ right
    assert torch.linalg.matrix_norm(error, 2) < 0.02


def test_no_gradient_moves_nothing():
    assert not orthogonalized(torch.zeros(1, 4, 36)).any()


@pytest.mark.parametrize(
    "options", [{}, dict(fused=True), dict(foreach=True), dict(amsgrad=True, maximize=True)]
)
def test_other_weights_move_as_in_adamw(options):
    theirs = deepcopy(ours := weights_of(*NO_KERNELS))
    options = dict(lr=0.1, betas=(0.8, 0.9), weight_decay=0.3, **options)
    step_alike(MuonAdamW(ours, **options), torch.optim.AdamW(theirs, **options))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_kernels_move_as_in_muon(layout):
    start = torch.randn(16, 8, 3, 3)
    ours = start.clone(memory_format=layout).requires_grad_()
    theirs = start.flatten(1).clone().requires_grad_()
    # torch's update has an RMS of 0.2 times its rate, and ours of 0.4.
    muon = torch.optim.Muon([theirs], 0.02, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    step_alike(MuonAdamW([ours], lr=0.01, weight_decay=0.2), muon)
    moved, expected = ours - start, theirs.reshape_as(start) - start
    assert (moved - expected).norm() < 0.03 * expected.norm()  # torch's computes in bf16


def test_kernels_of_one_shape_move_together_as_they_would_alone():
    together = weights_of((8, 8, 3, 3), (16, 8, 3, 3), (8, 8, 3, 3))
    alone = deepcopy(together)
    for one, other in zip(together, alone, strict=True):
        one.grad = other.grad = torch.randn_like(one) * torch.rand(())
    for optimizer in (MuonAdamW(together), MuonAdamW([dict(params=[w]) for w in alone])):
        optimizer.step()
        optimizer.step()
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-6)


def test_a_loss_scaler_changes_no_update():
    scaled = deepcopy(plain := weights_of((8, 8, 3, 3), (8,)))
    for weights, is_enabled in ((plain, False), (scaled, True)):
        optimizer = MuonAdamW(weights, fused=True)
        scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=is_enabled)
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(sum(weight.sin().sum() for weight in weights)).backward()
            scaler.step(optimizer)
            scaler.update()
    torch.testing.assert_close(scaled, plain, rtol=0, atol=0)


def test_it_goes_on_from_its_state():
    first = MuonAdamW(weights := weights_of((8, 8, 3, 3), (8,)), fused=True)
    step_alike(first)
    second = MuonAdamW(copies := deepcopy(weights), fused=True)
    second.load_state_dict(deepcopy(first.state_dict()))
    step_alike(first, second)
    torch.testing.assert_close(weights, copies, rtol=0, atol=0)


def test_a_hook_runs_once_and_can_withhold_the_step():
    torch.optim.AdamW(weights_of((1,)))  # torch then wraps the parent's `step` with the hooks too
    before, calls = deepcopy(weights := weights_of((8, 8, 3, 3), (8,))), []
    optimizer = MuonAdamW(weights, fused=True)
    optimizer.register_step_pre_hook(lambda *_: calls.append(optimizer.zero_grad()))
    step_alike(optimizer, steps=1)
    assert len(calls) == 1
    torch.testing.assert_close(weights, before, rtol=0, atol=0)


def test_a_loss_scaler_skips_an_overflow():
    before = deepcopy(weights := weights_of((8, 8, 3, 3), (8,)))
    optimizer, scaler = MuonAdamW(weights, fused=True), torch.amp.GradScaler("cpu")
    scaler.scale(sum(weight.sum() for weight in weights) * 1e38).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(weights, before, rtol=0, atol=0)
