"""The commands that describe a machine or a model: `doctor` and `info`."""

import json
import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

from swin_det.cli import flags
from swin_det.cli.printing import table
from swin_det.errors import printable, some_of


def add_doctor(parser: ArgumentParser) -> None:
    """Print versions, devices and back ends."""
    text = "also check and time each attention back end, in about a minute"
    parser.add_argument("--benchmark", action="store_true", help=text)
    flags.add_device(parser)


def run_doctor(benchmark: bool, device: str | None) -> None:
    from swin_det.diagnostics.doctor import doctor

    print("\n".join(f"{name:<12} {fact}" for name, fact in doctor().items()), flush=True)
    if benchmark:
        _benchmark(device)


def _benchmark(device: str | None) -> None:
    from swin_det.devices import choose_device
    from swin_det.diagnostics.benchmark import benchmark

    verdicts = benchmark(chosen := choose_device(device))
    working = [each for each in verdicts if not each.problem]
    rows = [[each.name, f"{each.inference:.3f} s", f"{each.training:.3f} s"] for each in working]
    print(f"\nSwin-T on {chosen}. These back ends agree with the reference:")
    print(table(["Back end", "Inference", "Forward and backward"], rows))
    for each in (each for each in verdicts if each.problem):
        print(f"Not {each.name}: {each.problem}.")
    for_inference = min(working, key=lambda each: each.inference).name
    for_training = min(working, key=lambda each: each.training).name
    print(f"Use attention={for_inference!r} for inference, and {for_training!r} for training.")


def add_info(parser: ArgumentParser) -> None:
    """Show shapes, parameters and multiply-adds by stage, and the speed."""
    add = parser.add_argument
    add("source", metavar="MODEL", help="a config, a checkpoint or an exported file")
    text = "count at this size; default: that of training, or 1280 800 as in the published figures"
    flags.add_image_size(parser, text)
    add("--plots", type=Path, metavar="DIR", help="draw windows, masks and biases")
    text = "with --plots, also draw each stage's features and attention over this photo"
    add("--image", type=Path, metavar="FILE", help=text)
    text = "the photo's pixel whose attention to draw; default: its centre"
    add("--at", type=float, nargs=2, metavar=("X", "Y"), help=text)
    add("--speed", action="store_true", help="time the whole detector, one image at a time")
    flags.add_device(parser)
    flags.add_runtime(parser)
    flags.add_config_option(parser)
    flags.add_json(parser)


def run_info(as_json: bool, **options: Any) -> None:
    from swin_det.diagnostics.info import FileSummary, info

    with redirect_stdout(sys.stderr):  # mmengine logs to standard output
        summary, speed = info(**options)
    if as_json:
        print(json.dumps(asdict(summary) | (asdict(speed) if speed else {}), indent=2))
        return
    if isinstance(summary, FileSummary):
        _print_facts(asdict(summary))
    else:
        _print_tables(summary)
    if speed is not None:
        print(f"Latency: {speed.latency_ms:.0f} ms. Frames a second (FPS): {speed.fps:.3g}.")
        print(f"Timed on {speed.device}, on {speed.images}; {speed.objects:.0f} objects in each.")


def _print_facts(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        if value is not None:
            text = some_of(value, 10) if isinstance(value, list) else str(value)
            print(printable(f"{name.replace('_', ' '):<12} {text}"))


def _print_tables(summary: Any) -> None:
    rows = [(p.name, "x".join(map(str, p.shape)), p) for p in summary.parts]
    parts = [
        [name, shape, f"{part.parameters / 1e6:.2f}M", _billions(part.multiply_adds)]
        for name, shape, part in [*rows, ("total", "", summary)]
    ]
    attention = [
        [f"stage {index}", _billions(windowed), _billions(whole), f"{whole / windowed:.1f}x"]
        for index, (windowed, whole) in enumerate(map(astuple, summary.attention))
    ]
    print("For one {}x{} image:".format(*summary.image_size))
    print(table(["Part", "Output", "Parameters", "Multiply-adds"], parts))
    print(f"Trainable parameters: {summary.trainable_parameters:,} of {summary.parameters:,}.")
    print(table(["Attention", "In windows", "If global", "Saving"], attention))


def _billions(count: int) -> str:
    return f"{count / 1e9:.2f}G"
