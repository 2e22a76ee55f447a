"""The fast path must be invisible, apart from its speed and memory."""

import gc
import shutil
from itertools import product

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrize, prune

from benchmarks.memory import saved_bytes
from swin_det.ops.windows import Chunk
from tests.helpers import (
    DEVICE,
    GRADIENT_TOLERANCE,
    assert_all_close,
    narrow_trunk,
    one_and_sweep,
    outputs_and_gradients,
    randomized,
    weighted_sum,
)

pytestmark = pytest.mark.usefixtures("like_a_large_input")


@pytest.fixture
def images():
    return torch.randn(3, 3, 70, 93, device=DEVICE)


def pair(**changes):
    return narrow_trunk(**changes), narrow_trunk(attention="reference", **changes)


def assert_agree(models, images):
    """In training, from one seed, and in inference."""
    results = []
    for model in models:
        torch.manual_seed(0)
        outputs, gradients = outputs_and_gradients(model.train(), images)
        with torch.no_grad():
            results.append(((*outputs, *model.eval()(images)), gradients))
    assert_all_close(results[0][0], results[1][0])
    assert_all_close(results[0][1], results[1][1], GRADIENT_TOLERANCE)


@pytest.mark.parametrize(
    "changes",
    [dict(drop_path_rate=0.5), dict(drop_rate=0.2), dict(with_cp=True), dict(qkv_bias=False)],
    ids=str,
)
def test_options(changes, images):
    assert_agree(pair(**changes), images)


class Doubled(nn.Module):
    def forward(self, tensor):
        return 2 * tensor


MEDDLING = {
    "hook": lambda block: block.attn.qkv.register_forward_hook(lambda m, x, y: 2 * y),
    "pre-hook": lambda block: block.mlp.register_forward_pre_hook(lambda m, x: x[0].flip(1)),
    "adapter": lambda block: setattr(block.mlp, "fc1", nn.Sequential(block.mlp.fc1, Doubled())),
    "patched": lambda block: setattr(block.norm2, "forward", torch.tanh),
    "tanh gelu": lambda block: setattr(block.mlp.act, "approximate", "tanh"),
    "pruned": lambda block: prune.l1_unstructured(block.attn.proj, "weight", 0.5),
    "parametrized": lambda block: parametrize.register_parametrization(
        block.mlp.fc2, "weight", Doubled()
    ),
    "frozen norm": lambda block: block.norm1.requires_grad_(False),
    "frozen linear": lambda block: block.attn.qkv.requires_grad_(False),
}


@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_changed_layers_take_effect(meddle, images):
    models = pair()
    for model in models:
        meddle(model.stages[0].blocks[1])
    assert_agree(models, images)


def test_nothing_goes_stale(images):
    models = pair()
    changes = [
        lambda model: torch.optim.SGD(model.parameters(), lr=1e-5).step(),
        lambda model: model.load_state_dict(randomized(narrow_trunk(), seed=5).state_dict()),
        lambda model: [parameter.data.mul_(0.9) for parameter in model.parameters()],
    ]
    for change in changes:
        assert_agree(models, images)
        for model in models:
            change(model)
    assert_agree([model.double() for model in models], images.double())
    assert_agree([model.float().cpu() for model in models], images.cpu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "cast weights"])
def test_16_bits_lose_about_what_the_reference_loses(dtype, autocast, images):
    def flat(model, dtype):
        model = model if autocast else model.to(dtype)
        with torch.autocast(DEVICE, dtype, enabled=autocast and dtype != torch.float32):
            outputs = model(images if autocast else images.to(dtype))
        weighted_sum(outputs).backward()
        parts = (outputs, [parameter.grad for parameter in model.parameters()])
        return [torch.cat([tensor.flatten().float() for tensor in part]) for part in parts]

    exact = flat(narrow_trunk(), torch.float32)
    for truth, ours, plain in zip(exact, *(flat(m, dtype) for m in pair()), strict=True):
        assert (ours - truth).norm() < 1.5 * (plain - truth).norm()


def test_holds_under_0_6_of_the_references_memory():
    shape = dict(embed_dims=32, num_heads=(1, 2, 4, 8), depths=(2, 2, 6, 2))
    lean, plain = (saved_bytes(m.cpu(), torch.randn(1, 3, 224, 448)) for m in pair(**shape))
    assert lean < 0.6 * plain


@torch.no_grad()
@pytest.mark.slow
def test_a_thousand_sizes_leave_a_bounded_cache(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # slow to set up for each size
    model = narrow_trunk(depths=(2,), num_heads=(1,), out_indices=(0,)).eval()
    for height, width in product(range(1, 41), range(1, 26)):
        model(torch.zeros(1, 3, 4 * height, 4 * width, device=DEVICE))
    # 32 layouts, each of up to 24 windows in chunks of 4
    assert 0 < sum(type(each) is Chunk for each in gc.get_objects()) <= 32 * 6


@pytest.mark.parametrize(
    ("train", "backend", "depths"),
    one_and_sweep(
        (False, "aot_eager", (2, 1)), (True, "aot_eager", (2, 1)), (True, "inductor", (1,))
    ),
)
@pytest.mark.slow
def test_compiles_whole_and_once_for_all_sizes(train, backend, depths):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    torch.compiler.reset()
    stages = tuple(range(len(depths)))
    model = narrow_trunk(depths=depths, num_heads=(2,) * len(depths), out_indices=stages)
    model.train(train)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for size in [(64, 96), (75, 53), (112, 56), (41, 130), (96, 64)]:
        images = torch.randn(2, 3, *size, device=DEVICE)
        if train:
            actual, expected = (outputs_and_gradients(m, images)[1] for m in (compiled, model))
            assert_all_close(actual.values(), expected.values(), GRADIENT_TOLERANCE)
        else:
            with torch.no_grad():
                assert_all_close(compiled(images), model(images))
    assert counter.frame_count == 2  # torch's own rule: one for the first size, one for any


@pytest.mark.slow
def test_torchs_current_onnx_exporter_meets_only_standard_operators(images, monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    model = narrow_trunk().eval()
    program = torch.export.export(model, (images,), strict=False)
    assert not [node for node in program.graph.nodes if "swin_det" in str(node.target)]
    assert_all_close(program.module()(images), model(images))


def test_a_trace_is_not_tied_to_its_size(images):
    model = narrow_trunk().eval()
    with pytest.warns(torch.jit.TracerWarning):
        traced = torch.jit.trace(model, torch.randn(1, 3, 64, 64, device=DEVICE))
    assert_all_close(traced(images), model(images))
