from mmengine.logging import MessageHub
from torch import tensor

from swin_det.engine.message_hub import DeferringHub


def test_it_holds_what_mmengines_does():
    hubs = [MessageHub.get_instance("eager"), DeferringHub.get_instance("deferring")]
    assert MessageHub.get_current_instance() is hubs[1]
    for hub in hubs:
        changing = tensor([2.0])
        for value, count in ((tensor(1.0), 1), (changing, 3), (5, 1), (tensor(7.0), 2)):
            hub.update_scalar("train/loss", value, count)
            hub.update_scalar("train/other", changing)
            changing += 1
    for name in ("train/loss", "train/other"):
        found, expected = hubs[1].log_scalars[name], hubs[0].get_scalar(name)
        assert [each.tolist() for each in found.data] == [each.tolist() for each in expected.data]
