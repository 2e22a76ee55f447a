"""Print a Markdown table of our speed-ups and memory shares. Run nothing else meanwhile."""

import logging
from argparse import ArgumentParser
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch

from benchmarks import backbone, gpu_counts, memory, peers
from benchmarks.backbone import Setup
from swin_det.constants import EXECUTIONS
from swin_det.ops import backends

_COUNTS = "gpu-counts"
Case = Callable[[Setup], dict[str, str]]


def all_cases() -> dict[str, Case]:
    shapes = {"tiny": peers.TINY, "base12": peers.BASE_12, "v2": peers.V2_TINY}
    modes = {"infer": False, "train": True}
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    cases: dict[str, Case] = {}
    for shape, mode, dtype in product(shapes, modes, dtypes):
        cases[f"{shape}-{mode}-{dtype}"] = partial(
            backbone.at_one_size, shape=shapes[shape], train=modes[mode], dtype=dtypes[dtype]
        )
    for mode, train in modes.items():
        cases[f"changing-sizes-{mode}"] = partial(backbone.at_changing_sizes, train=train)
    if find_spec("mmdet"):
        from mmengine.logging import MMLogger

        from benchmarks.detector import CONFIGS, training_peak, whole_detector

        MMLogger.get_instance("mmengine", log_level=logging.ERROR)
        for name, config in CONFIGS.items():
            for mode, train in modes.items():
                cases[f"{name}-{mode}"] = partial(whole_detector, config=config, train=train)
            cases[f"{name}-train-amp"] = partial(
                whole_detector, config=config, train=True, amp=True
            )
            cases[f"{name}-train-peak"] = partial(training_peak, config=config)
            cases[f"{name}-train-amp-peak"] = partial(training_peak, config=config, amp=True)
        if find_spec("onnxruntime"):
            from benchmarks.exported import in_onnxruntime

            cases["onnxruntime-infer-fp32"] = in_onnxruntime
    cases["held-for-backward"] = memory.held_for_backward
    for size in ((640, 960), (1280, 1920), (2560, 3840)):
        cases[f"peak-{size[0]}x{size[1]}"] = partial(memory.inference_peak, size=size)
    return cases


def main() -> None:
    cases = all_cases()
    parser = ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=["*"], help=f"{_COUNTS}, or patterns of: {', '.join(cases)}"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, help=f"default: 1, and 2 for {_COUNTS}")
    parser.add_argument("--size", type=int, nargs=2, default=(800, 1216), metavar=("H", "W"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--attention", choices=backends.NAMES, default="auto")
    parser.add_argument(
        "--peers", dest="rivals", nargs="*", choices=peers.BUILDERS, default=peers.installed()
    )
    parser.add_argument("--execution", choices=EXECUTIONS, default="auto", help="of our detectors")
    parser.add_argument("--json", action="store_true", help=f"with {_COUNTS}: only whole steps")
    options = vars(parser.parse_args())
    patterns, as_json = options.pop("cases"), options.pop("json")
    if patterns == [_COUNTS]:
        if not find_spec("triton") or (as_json and not find_spec("mmdet")):
            parser.error(f"{_COUNTS} needs Triton, and for whole steps mmdet")
        batch, peer = options["batch"] or 2, "mmdet" if find_spec("mmdet") else "reference"
        if as_json:
            return gpu_counts.print_json(batch, options["size"])
        return gpu_counts.print_tables(batch, options["size"], peer)
    if as_json:
        parser.error(f"--json is for {_COUNTS}")
    options["batch"] = options["batch"] or 1
    chosen = [name for name in cases if any(fnmatch(name, pattern) for pattern in patterns)]
    if not chosen:
        parser.error(f"no case matches; there are {', '.join(cases)}")
    setup = Setup(**options)
    logging.getLogger("benchmarks").addHandler(logging.StreamHandler())  # it says which step runs
    logging.getLogger("benchmarks").setLevel(logging.INFO)

    on_cpu = setup.device == "cpu"
    where = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.cuda.get_device_name()
    print(f"torch {torch.__version__} on {where}; batch {setup.batch} at {tuple(setup.size)}")
    print(f"Speed-ups are the median (and range) of {setup.rounds} rounds.\n")
    columns = ["case", "ours", *setup.rivals, "of matmul rate"]
    print("|", " | ".join(columns), "|\n|" + "---|" * len(columns))
    for name in chosen:
        row = cases[name](setup) | {"case": name}
        print("|", " | ".join(row.get(column, "") for column in columns), "|", flush=True)


if __name__ == "__main__":
    main()
