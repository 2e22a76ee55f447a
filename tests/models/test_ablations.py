import torch

from tests.helpers import DEVICE, assert_all_close, narrow_trunk


def test_without_the_shift_windows_stay_apart():
    images = torch.randn(1, 3, 56, 56, device=DEVICE)
    for shift_windows in (False, True):
        model = narrow_trunk(shift_windows=shift_windows, out_indices=(0,))
        whole, corner = model(images)[0][..., :7, :7], model(images[..., :28, :28])[0]
        assert torch.allclose(whole, corner, atol=1e-4) != shift_windows


def test_no_relative_bias_is_a_zero_table_that_is_not_trained():
    ablated, full = narrow_trunk(relative_bias=False), narrow_trunk()
    tables = full.load_state_dict(ablated.state_dict(), strict=False).missing_keys
    assert len(tables) == 8 and all(name.endswith("bias_table") for name in tables)
    for name in tables:
        full.get_parameter(name).data.zero_()
    images = torch.randn(1, 3, 40, 50, device=DEVICE)
    assert_all_close(ablated(images), full(images))
