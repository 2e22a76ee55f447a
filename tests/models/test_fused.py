"""The fused blocks against the plain ones. Without a GPU, Triton's interpreter runs the kernels."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from swin_det.models.bypass import staying_channels_last
from swin_det.ops import backends, kernels
from tests.helpers import (
    DEVICE,
    GRADIENT_TOLERANCE,
    assert_all_close,
    narrow_trunk,
    one_and_sweep,
    outputs_and_gradients,
)

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
TWO_STAGES = dict(depths=(2, 2), num_heads=(1, 2), strides=(4, 2), out_indices=(0, 1))
V2 = dict(version=2, pretrained_window_sizes=((4, 4), (3, 3)))


def fused_nodes(outputs):
    seen, todo = set(), [output.grad_fn for output in outputs]
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
    return sum(type(node).__name__ == "_BlockBackward" for node in seen)


def fused_and_plain(**changes):
    options = TWO_STAGES | dict(window_size=(4, 5), drop_path_rate=0.4) | changes
    return [narrow_trunk(attention=name, **options) for name in ("triton", "reference")]


def assert_same_results(models, images, tolerances=(1e-4, GRADIENT_TOLERANCE)):
    results = []
    for model in models:
        torch.manual_seed(3)
        results.append(outputs_and_gradients(model, images))
    for found, expected, tolerance in zip(*results, tolerances, strict=True):
        assert_all_close(found, expected, tolerance)
    return results[0][0]


@pytest.mark.parametrize("version", [{}, V2], ids=["v1", "v2"])
@pytest.mark.usefixtures("with_kernels")
def test_each_block_is_one_node_and_equals_the_plain_one(version):
    outputs = assert_same_results(fused_and_plain(**version), torch.randn(2, 3, 19, 26).to(DEVICE))
    assert fused_nodes(outputs) == 4
    assert all(output.is_contiguous() for output in outputs)


@pytest.mark.usefixtures("quick_attention")
@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 3), st.just(3), st.integers(1, 45), st.integers(1, 45)),
    version=st.sampled_from([{}, V2]),
    options=st.fixed_dictionaries(
        {},
        optional=dict(
            with_cp=st.just(True),
            frozen_stages=st.integers(0, 1),
            qkv_bias=st.just(False),
            relative_bias=st.just(False),
            patch_norm=st.just(False),
            out_indices=st.just((1,)),
            depths=st.just((1, 3)),
            position_embedding=st.sampled_from(["learned", "sine"]),
        ),
    ),
)
def test_any_size_and_option(shape, version, options):
    models, images = fused_and_plain(**version, **options), torch.randn(shape, device=DEVICE)
    outputs = assert_same_results(models, images)
    assert fused_nodes(outputs) == 4
    with torch.no_grad():
        assert_all_close(*(model.eval()(images) for model in models))


class Adapter(nn.Linear):
    def forward(self, rows):
        return super().forward(rows) * 1.5


@pytest.mark.usefixtures("quick_attention")
@pytest.mark.parametrize("version", [{}, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("name", "fused_blocks"),
    [
        ("stages.0.blocks.1.mlp.fc1", 3),
        ("stages.0.blocks.1.norm1", 3),
        ("stages.1.blocks.0.attn", 3),
        ("stages.1.blocks.0", 4),
        ("stages.0", 4),
        ("norm0", 4),
        ("stages.0.downsample.norm", 4),
        ("patch_embed.norm", 4),
    ],
)
def test_a_hook_takes_effect_and_the_rest_stays_fused(version, name, fused_blocks, monkeypatch):
    monkeypatch.setattr(kernels, "run_on", lambda device: True)
    monkeypatch.setattr(kernels, "launcher_of", lambda twin: twin)
    models = fused_and_plain(**version)
    for model in models:
        model.get_submodule(name).register_forward_hook(lambda _, inputs, output: output.sin())
    outputs = assert_same_results(models, torch.randn(2, 3, 30, 22, device=DEVICE))
    assert fused_nodes(outputs) == fused_blocks


@pytest.mark.usefixtures("quick_attention")
def test_an_adapter_takes_effect():
    models = fused_and_plain()
    for model in models:
        model.stages[0].blocks[1].attn.qkv.__class__ = Adapter
    assert fused_nodes(assert_same_results(models, torch.randn(1, 3, 30, 22).to(DEVICE))) == 3


@pytest.mark.usefixtures("with_kernels", "interpreter_knows_bf16")
@pytest.mark.parametrize(
    ("version", "dtype"), one_and_sweep(({}, torch.bfloat16), (V2, torch.float16))
)
def test_mixed_precision_is_right_to_a_few_roundings(version, dtype, monkeypatch):
    # At the kinks of V2's position bias, a rounding would switch a whole gradient on or off.
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: torch.nn.functional.silu(x))
    fused, plain = fused_and_plain(**version, depths=(2, 1))
    images = torch.randn(2, 3, 14, 18, device=DEVICE)
    fused.forward = torch.autocast(DEVICE, dtype)(fused.forward)
    rounding = torch.finfo(dtype).eps
    outputs = assert_same_results([fused, plain], images, (8 * rounding, 40 * rounding))
    assert {output.dtype for output in outputs} == {torch.float32}
    with torch.no_grad(), staying_channels_last(True):
        output = fused(images)[0]
    assert output.dtype == dtype and output.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.usefixtures("quick_attention")
def test_with_cp_and_frozen_stages_keep_less():
    from benchmarks.memory import saved_bytes

    images = torch.randn(1, 3, 64, 64, device=DEVICE)
    whole, recomputing, frozen = (
        saved_bytes(fused_and_plain(**changes)[0], images)
        for changes in ({}, dict(with_cp=True), dict(frozen_stages=1))
    )
    assert recomputing < 0.3 * whole and frozen < 0.5 * whole


@pytest.fixture
def gpu(monkeypatch):
    """Maps that claim to be on a GPU of today."""
    monkeypatch.setattr("swin_det.ops.triton_attention._IS_INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr("swin_det.ops.kernels.probe.launch", lambda device: None)
    caches = (kernels.unavailable_reason, kernels.warn_once)
    for cache in caches:
        cache.cache_clear()
    shape = torch.Size([1, 200, 304, 96])
    yield Mock(is_cpu=False, device=torch.device("cuda", 0), dtype=torch.float32, shape=shape)
    for cache in caches:
        cache.cache_clear()


def test_auto_fuses_on_a_gpu_alone(gpu, caplog):
    assert backends.fuses("auto", gpu, (7, 7), 32, 0.0)
    assert not backends.fuses("sdpa", gpu, (7, 7), 32, 0.0)
    assert not backends.fuses("auto", torch.zeros(1, 7, 7, 96), (7, 7), 32, 0.0)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("target", "stand_in", "cause"),
    [
        ("swin_det.ops.kernels.find_spec", lambda name: None, "not installed"),
        ("torch.cuda.get_device_capability", lambda device: (7, 5), "compute capability"),
        (
            "swin_det.ops.kernels.probe.launch",
            Mock(side_effect=RuntimeError("Failed to find C compiler.")),
            "Failed to find C compiler",
        ),
    ],
)
def test_without_triton_auto_says_so_once(gpu, target, stand_in, cause, monkeypatch, caplog):
    monkeypatch.setattr(target, stand_in)
    assert not any(backends.fuses("auto", gpu, (7, 7), 32, 0.0) for _ in range(3))
    (line,) = caplog.messages
    assert "uses sdpa" in line and cause in line
