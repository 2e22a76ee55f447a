"""mmdet's own Swin, and ours with the same weights."""

from swin_det import SwinBackbone
from tests.helpers import NARROW, randomized

from mmdet.models.backbones import SwinTransformer

HUB_TINY = "microsoft/swin-tiny-patch4-window7-224"


def mmdet_swin(**changes):
    return randomized(SwinTransformer(**NARROW | changes))


def twins(attention="auto", **changes):
    """(ours, mmdet's)"""
    theirs = mmdet_swin(**changes)
    ours = SwinBackbone(**NARROW | changes, attention=attention)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs
