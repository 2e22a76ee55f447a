import json
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, register_random, settings

# Most tests need a CPU's exact sums. `make gpu-check` asks for the GPU, and runs those made for it.
if not os.environ.get("SWIN_DET_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton and swin_det are imported

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


class TorchRandom:
    """Lets hypothesis seed torch for each example, so that a failure repeats."""

    seed = staticmethod(torch.manual_seed)
    setstate = staticmethod(lambda state: torch.set_rng_state(torch.ByteTensor(list(state))))
    getstate = staticmethod(lambda: bytes(torch.get_rng_state().tolist()))


register_random(TORCH_RANDOM := TorchRandom())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make quick` trains nothing."""
    for item in items:
        if {"trained", "tiny"} & set(item.fixturenames):
            item.add_marker("slow")


@pytest.fixture(autouse=True, scope="session")
def quick_set_up():
    from tests.helpers import speed_up_mmengine

    with pytest.MonkeyPatch.context() as patch:
        if find_spec("mmengine"):
            speed_up_mmengine(patch.setattr)
        yield


@pytest.fixture(autouse=True, scope="session")
def train_early(request, quick_set_up):
    """The first of several processes trains the shared model at once, so that none waits for it."""
    is_needed = any("trained" in item.fixturenames for item in request.session.items)
    if is_needed and os.environ.get("PYTEST_XDIST_WORKER") == "gw0":
        request.getfixturevalue("trained")


@pytest.fixture(autouse=True, scope="session")
def hear_ctrl_c():
    """A shell's background job starts with SIGINT ignored, and some tests send it."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def like_a_large_input(monkeypatch):
    """So that small maps take several chunks and oneDNN's products, as real ones do."""
    monkeypatch.setattr("swin_det.ops.matmul._MIN_MULTIPLY_ADDS", 0)
    monkeypatch.setattr("swin_det.ops.matmul.widest_for_onednn", lambda: float("inf"))
    monkeypatch.setattr("swin_det.ops.layout.MIN_VALUES", 0)
    monkeypatch.setattr("swin_det.ops.windows._FULL_WIDTH", 0)
    monkeypatch.setattr("swin_det.ops.windows._CPU_CHUNK_TOKENS", 150)


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets that docs/development.md describes."""
    folder = os.environ.get("SWIN_DET_TEST_DATA")
    if not folder:
        pytest.skip("SWIN_DET_TEST_DATA is not set")
    return Path(folder, "data")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A small generated data set. Tests that change it take a copy."""
    from swin_det.data.shapes import write_shapes

    folder = tmp_path_factory.mktemp("shapes")
    write_shapes(folder, train_images=8, val_images=5)
    return folder


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The demo's folder after a short run, and its scores. All test processes share one run."""
    from filelock import FileLock

    from swin_det.commands.demo import demo

    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with FileLock(root / "demo.lock"):
        if not (root / "demo.json").exists():
            (root / "demo.json").write_text(json.dumps(demo(root / "demo", epochs=1)))
    return root / "demo", json.loads((root / "demo.json").read_text())


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The file of a config that trains in a second."""
    from tests.detectors import tiny_config

    path = tmp_path_factory.mktemp("config") / "tiny.py"
    tiny_config().dump(path)
    return path


@pytest.fixture
def without_report(monkeypatch):
    """Drawing it, and its picture of a batch, takes longer than a tiny run."""
    monkeypatch.setattr("swin_det.reporting.results.write_report", lambda *_: None)
    monkeypatch.setattr("swin_det.engine.batch_picture._SAMPLES", 0)


@pytest.fixture
def full_precision(monkeypatch):
    """A GPU's convolutions otherwise round their inputs to ten bits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def interpreter_knows_bf16(monkeypatch):
    """Triton's interpreter would multiply the bit patterns, and truncate where a GPU rounds."""
    if torch.cuda.is_available() or not find_spec("triton"):
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widening_dot(self, left, right, *others):
        return dot(self, cast(self, left, tl.float32), cast(self, right, tl.float32), *others)

    def rounding_cast(self, source, target):
        if target.scalar != tl.bfloat16:
            return cast(self, source, target)
        bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(bits.numpy(), tl.bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", widening_dot)
    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding_cast)


@pytest.fixture
def with_kernels(monkeypatch):
    """Have Triton's kernels stand in for their twins. With no GPU, its interpreter runs them."""
    pytest.importorskip("triton")
    if not torch.cuda.is_available():
        monkeypatch.setattr("swin_det.ops.kernels.unavailable_reason", lambda device: None)


@pytest.fixture
def quick_attention(monkeypatch):
    """With no GPU, put the reference in place of the attention kernels, which interpret slowly."""
    from swin_det.ops import reference, triton_attention

    def attend(qkv, padding, table, window, shift, scale):
        attended = reference.window_attention(qkv, padding, table, window, shift, scale, 0.0)
        return attended.contiguous(), qkv.new_zeros(1)

    @torch.enable_grad()
    def gradients(grad, qkv, padding, table, attended, log_sums, *settings):
        leaves = [each.detach().requires_grad_() for each in (qkv, padding, table)]
        return torch.autograd.grad(attend(*leaves, *settings)[0], leaves, grad)

    if not torch.cuda.is_available():
        monkeypatch.setattr(triton_attention, "attend", attend)
        monkeypatch.setattr(triton_attention, "gradients", gradients)


@pytest.fixture
def recorder(monkeypatch, quick_attention):
    """Have a CPU record and replay graphs, through `tests/engine/recording.py`."""
    from tests.engine import recording

    recorder = recording.Recorder()
    recording.use_twins_as_kernels(monkeypatch)
    monkeypatch.setattr("swin_det.batched.graphs.CudaRecorder", lambda: recorder)
    monkeypatch.setattr("swin_det.config.runtime._DEVICES_WITH_GRAPHS", ("cpu",))
    return recorder
