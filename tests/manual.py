"""The programs and commands in the manual, as it stands and as each release had it.

To record a release's, run at its commit: python -m tests.manual > tests/released/COMMIT/manual.json
"""

import inspect
import json
import re
import shlex
from pathlib import Path

import pytest

import swin_det

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# `train` makes the checkpoint, and `Detector` the detector, that later examples use.
_FIRST_DOCSTRINGS = "train Detector Detector.load Detector.predict Detector.predict_each"


def public(name):
    found = swin_det
    for part in name.split("."):
        found = getattr(found, part)
    return found


def _read_page(page):
    text = page.read_text()
    blocks = {kind: re.findall(rf"```{kind}\n(.*?)```", text, re.S) for kind in ("python", "sh")}
    found = re.findall(r"^(?:swin-det|torchrun .* -m swin_det) (.*)$", "".join(blocks["sh"]), re.M)
    return dict(python=blocks["python"], commands=found)


def _read_docstrings():
    """The examples in the reference, in an order in which they can run."""
    names = dict.fromkeys([*_FIRST_DOCSTRINGS.split(), *sorted(swin_det.__all__)])
    return [inspect.getdoc(public(name)).partition("Example:\n")[2] for name in names]


def _versions(page, read):
    """Each version of a page once, for `parametrize`."""
    found = {"current": read()}
    for file in sorted(ROOT.glob("tests/released/*/manual.json")):
        if (released := json.loads(file.read_text()).get(page)) not in (None, *found.values()):
            found[file.parent.name] = released
    return [pytest.param(contents, id=f"{page}-{name}") for name, contents in found.items()]


def versions_of(page):
    return _versions(page, lambda: _read_page(ROOT / page))


def for_each_version(page):
    """Run a test with `page` as this page stands, and as it stood in releases where it differed."""
    return pytest.mark.parametrize("page", versions_of(f"docs/{page}"))


def for_each_version_of_docstrings():
    return pytest.mark.parametrize("docstrings", _versions("docstrings", _read_docstrings))


def commands(page):
    """The arguments of each `swin-det` command, also of one that torchrun starts."""
    return [shlex.split(line, comments=True) for line in page["commands"]]


if __name__ == "__main__":
    pages = {page.relative_to(ROOT).as_posix(): _read_page(page) for page in PAGES}
    print(json.dumps(pages | dict(docstrings=_read_docstrings()), indent=1))
