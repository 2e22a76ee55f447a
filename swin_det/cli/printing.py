"""Results as text."""

from collections.abc import Mapping

from mmengine.dist import master_only
from terminaltables import AsciiTable

from swin_det.workflows.info import Summary


@master_only
def print_scores(metrics: Mapping[str, float]) -> None:
    for title, kind in (("Box", "bbox"), ("Mask", "segm")):
        keys = {name: f"coco/{kind}_{name}" for name in ("mAP", "mAP_50", "mAP_75")}
        if scores := [f"{name} {metrics[key]:.3f}" for name, key in keys.items() if key in metrics]:
            print(f"{title:<5}", "  ".join(scores))


def summary_tables(summary: Summary) -> str:
    parts = [
        [part.name, "x".join(map(str, part.shape)), _m(part.parameters), _g(part.multiply_adds)]
        for part in summary.parts
    ]
    parts.append(["total", "", _m(summary.parameters), _g(summary.multiply_adds)])
    attention = [
        [
            f"stage {index}",
            _g(cost.windowed),
            _g(cost.whole_map),
            f"{cost.whole_map / cost.windowed:.1f}x",
        ]
        for index, cost in enumerate(summary.attention)
    ]
    long_side, short_side = summary.image_size
    return "\n".join(
        [
            f"For one {long_side}x{short_side} image:",
            _table(["Part", "Output", "Parameters", "Multiply-adds"], parts),
            _table(["Attention", "In windows", "If global", "Saving"], attention),
        ]
    )


def _table(heading: list[str], rows: list[list[str]]) -> str:
    table = AsciiTable([heading, *rows])
    table.justify_columns = dict.fromkeys(range(1, len(heading)), "right")
    return table.table


def _m(count: int) -> str:
    return f"{count / 1e6:.2f}M"


def _g(count: int) -> str:
    return f"{count / 1e9:.2f}G"
