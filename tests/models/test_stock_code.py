"""A fast form runs only in place of code that is ours, and unchanged."""

from functools import wraps

import pytest
import torch
from torch import nn

from swin_det.models import fast_block, stock_code, trunk
from swin_det.models.block import Mlp, SwinBlock, WindowAttention
from swin_det.models.patches import PatchMerging
from swin_det.models.v2 import CosineWindowAttention, SwinV2Block
from swin_det.ops import reference
from tests.helpers import assert_all_close, narrow_trunk

V2 = dict(version=2, pretrained_window_sizes=((7, 7),) * 4)


def test_the_fast_forms_know_the_plain_code():
    """If this fails, bring the fast forms up to date with your edit, and then the digest."""
    assert {
        name: stock_code.digest_of(name) for name in stock_code.PLAIN_FILES
    } == stock_code.PLAIN_FILES


def disturbed(original):
    @wraps(original)
    def method(*arguments, **options):
        return original(*arguments, **options).roll(1, -1)

    return method


def changes_both_alike(change, attention="auto", **options):
    """The change must matter, and give the fast back end the plain one's outputs."""
    plain, fast = (
        narrow_trunk(attention=name, **options).eval() for name in ("reference", attention)
    )
    fast.load_state_dict(plain.state_dict())
    images = torch.randn(1, 3, 30, 41)
    before = fast(images)
    change(plain, fast)
    after = fast(images)
    assert not torch.allclose(after[-1], before[-1], atol=1e-3)
    assert_all_close(after, plain(images))


METHODS = [
    (WindowAttention, "forward"),
    (WindowAttention, "attend"),
    (WindowAttention, "project"),
    (SwinBlock, "forward"),
    (SwinBlock, "drop_path"),
    (Mlp, "forward"),
    (trunk.SwinStage, "forward"),
    (PatchMerging, "forward"),
    (nn.Linear, "forward"),
    (nn.LayerNorm, "forward"),
    (nn.GELU, "forward"),
    (reference, "window_attention"),
]


@pytest.mark.usefixtures("with_kernels", "quick_attention")
@pytest.mark.parametrize("attention", ["auto", "triton"])
@pytest.mark.parametrize(("owner", "name"), METHODS, ids=lambda x: getattr(x, "__name__", x))
def test_a_replaced_method_is_called(owner, name, attention, monkeypatch):
    changes_both_alike(
        lambda *_: monkeypatch.setattr(owner, name, disturbed(getattr(owner, name))), attention
    )


@pytest.mark.parametrize(
    ("owner", "name"), [(CosineWindowAttention, "project"), (SwinV2Block, "forward")]
)
def test_a_replaced_method_of_v2_is_called(owner, name, monkeypatch):
    changes_both_alike(
        lambda *_: monkeypatch.setattr(owner, name, disturbed(getattr(owner, name))), **V2
    )


@pytest.mark.parametrize(("part", "name"), [("attn", "attend"), ("", "drop_path")])
def test_a_method_of_one_module_is_called(part, name):
    def change(*models):
        for model in models:
            module = model.stages[0].blocks[1].get_submodule(part)
            setattr(module, name, disturbed(getattr(module, name)))

    changes_both_alike(change)


def test_swapped_code_is_called(monkeypatch):
    def forward(self, tokens):
        return self.fc2(self.fc1(tokens))

    changes_both_alike(lambda *_: monkeypatch.setattr(Mlp.forward, "__code__", forward.__code__))


@pytest.fixture
def fast_blocks(monkeypatch):
    """Lists the shapes of the maps that the chunked form is given."""
    calls, original = [], fast_block.map_chunks
    monkeypatch.setattr(
        fast_block, "map_chunks", lambda *a: calls.append(a[1].shape) or original(*a)
    )
    return calls


def test_an_edited_file_runs_as_it_is(fast_blocks, monkeypatch, caplog):
    monkeypatch.setitem(stock_code.PLAIN_FILES, "models/block.py", "another digest")
    monkeypatch.setattr(stock_code, "_inspections", {})
    narrow_trunk()(torch.randn(1, 3, 30, 41))
    assert not fast_blocks and "models/block.py has been edited" in caplog.text


class Halved(WindowAttention):
    def attend(self, qkv, padding):
        return super().attend(qkv, padding) / 2


def test_attention_class_is_obeyed(fast_blocks, monkeypatch):
    monkeypatch.setattr(SwinBlock, "attention_class", Halved)
    narrow_trunk()(torch.randn(1, 3, 30, 41))
    assert not fast_blocks


def test_the_other_blocks_stay_fast(fast_blocks):
    def change(*models):
        for model in models:
            model.stages[1].blocks[0].attn.__class__ = Halved
        fast_blocks.clear()

    changes_both_alike(change)
    assert len(fast_blocks) == sum(narrow_trunk().spec.depths) - 1
