"""The charts of a run's report."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import MaxNLocator

from swin_det.evaluation.coco import KINDS, Evaluation
from swin_det.evaluation.mistakes import Mistakes
from swin_det.evaluation.ranking import RECALLS
from swin_det.reporting.overlay import drawable

Curves = Mapping[str, Sequence[Sequence[float]]]  # a name to its (step, value) points

MAX_CLASSES = 20  # more would be unreadable; the tables have them all
_PANELS_A_ROW = 5


def loss_chart(curves: Curves) -> Figure:
    axes = _curves(curves, "Loss")
    axes.set_yscale("log")
    return axes.figure  # type: ignore[return-value]


def ap_chart(curves: Curves) -> Figure:
    axes = _curves(curves, "Validation AP", marker="o", clip_on=False)
    axes.set(ylim=(0, 1), xlim=(0, None))
    return axes.figure  # type: ignore[return-value]


def _curves(curves: Curves, title: str, **style: Any) -> Axes:
    axes = Figure((6, 3.8), layout="constrained").subplots()
    for name, points in curves.items():
        look = dict(color="black", linewidth=2) if name == "loss" else dict(linewidth=1.2)
        options = {"marker": "." if len(points) < 3 else ""} | look | style
        axes.plot(*np.transpose(points), label=name, **options)
    axes.set(title=title, xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _with_legend(axes)


def _with_legend(axes: Axes) -> Axes:
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes


def threshold_chart(mistakes: Mistakes) -> Figure:
    axes = Figure((6, 3.8), layout="constrained").subplots()
    rates = mistakes.rates
    for name, values in dict(F1=rates.f1, precision=rates.precision, recall=rates.recall).items():
        look: Any = dict(color="black", linewidth=2) if name == "F1" else dict(linewidth=1.2)
        axes.step(rates.scores, values, where="post", label=name, **look)
    if rates.f1.any():
        axes.axvline(mistakes.threshold, color="grey", linestyle=":", label="best F1")
    axes.set(title="Against the threshold", xlabel="minimum score", xlim=(0, 1), ylim=(0, 1.03))
    return _with_legend(axes).figure  # type: ignore[return-value]


def most_frequent(confusion: np.ndarray) -> list[int]:
    """The labels to chart, in order: those with the most labelled, then detected, objects."""
    labelled, detected = confusion[:-1].sum(1), confusion[:, :-1].sum(0)
    ranked = np.lexsort((-detected, -labelled))[:MAX_CLASSES]
    return sorted(int(label) for label in ranked if labelled[label] or detected[label])


def precision_recall_chart(evaluation: Evaluation, labels: Sequence[int]) -> Figure:
    columns = min(len(labels), _PANELS_A_ROW)
    rows = -(-len(labels) // columns)
    figure = Figure((max(2.4 * columns, 4), 2.3 * rows + 0.7), layout="constrained")
    for index, label in enumerate(labels):
        axes = figure.add_subplot(rows, columns, index + 1, xlim=(0, 1), ylim=(0, 1.03))
        for kind, rankings in evaluation.rankings.items():
            has_labels = label in rankings and rankings[label].labels.size
            curve = rankings[label].precision() if has_labels else np.full(len(RECALLS), np.nan)
            style = "-" if kind == "bbox" else "--"
            axes.plot(RECALLS, curve, style, label=KINDS[kind])
        text, look = _name(evaluation.classes, label)
        axes.set_title(text, **look)
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize=8, loc="lower left")
    figure.supxlabel("recall", fontsize=10)
    figure.supylabel("precision", fontsize=10)
    return figure


def confusion_chart(confusion: np.ndarray, classes: Sequence[str], labels: Sequence[int]) -> Figure:
    shown = [*labels, len(classes)]
    counts = confusion[np.ix_(shown, shown)]
    names = [_name(classes, label) for label in labels]
    inches = max(0.42 * len(shown), 2.2) + 0.08 * max(10, *(len(text) for text, _ in names)) + 0.5
    figure = Figure((inches, inches), layout="constrained")
    axes = figure.subplots()
    levels = np.sqrt(counts / max(counts.max(), 1))  # the root keeps rare classes visible
    axes.imshow(levels, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        colour = "white" if levels[row, column] > 0.6 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=colour, size=9)
    for axis, last in ((axes.xaxis, "(missed)"), (axes.yaxis, "(no label)")):
        axis.set_ticks(range(len(shown)), [*(text for text, _ in names), last])
        for tick, (_, look) in zip(axis.get_ticklabels(), names, strict=False):
            tick.set(**look)
    axes.tick_params("x", rotation=90)
    axes.set(xlabel="detected as", ylabel="labelled as")
    return figure


def _name(classes: Sequence[str], label: int) -> tuple[str, dict[str, Any]]:
    text, file = drawable(classes[label], label)
    # matplotlib would read a pair of dollar signs as a formula.
    return text, dict(fontproperties=FontProperties(fname=file, size=10), parse_math=False)
