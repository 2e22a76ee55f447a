"""Fetch each published detector that can be reached, and score it beside its authors' figures."""

import sys
from argparse import ArgumentParser
from contextlib import redirect_stdout
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

from swin_det import Detector, InputError, RunError, evaluate
from swin_det.weights.zoo import GROUNDING_DINO_RECIPE, Published, published_detectors


def check(published: Published, data: Path) -> str:
    """Return a detector's scores. With no data, it is only run on one picture."""
    if not data.is_dir():
        prompt = "cat" if published.config == GROUNDING_DINO_RECIPE else None
        Detector.load(published.name, prompt=prompt).predict(np.zeros((480, 640, 3), np.uint8))
        return f"loads and runs; not scored, as there is no {data}"
    metrics = evaluate(published.name, data=data)
    figures = []
    for title, key, theirs in (
        ("box", "bbox", published.box_ap),
        ("mask", "segm", published.mask_ap),
    ):
        if theirs and (ours := metrics.get(f"coco/{key}_mAP")) is not None:
            figures.append(f"{title} AP {100 * ours:.1f} (authors: {theirs})")
    return ", ".join(figures)


def main() -> int:
    parser = ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="patterns; default: all")
    parser.add_argument("--data", type=Path, default=Path("data/coco"), help="with COCO's val2017")
    args, failures = parser.parse_args(), 0
    for published in published_detectors():
        if any(fnmatch(published.name, pattern) for pattern in args.names):
            try:
                with redirect_stdout(sys.stderr):
                    verdict = check(published, args.data)
            except (InputError, RunError) as error:
                is_unreachable = str(error).startswith("Could not download")
                verdict = "could not be fetched" if is_unreachable else f"FAILED: {error}"
                failures += not is_unreachable
            print(f"{published.name}: {verdict}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
