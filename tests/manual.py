"""The programs and commands in the manual."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def commands(page):
    """The arguments of each `swin-det` command, also of one that torchrun starts."""
    lines = "".join(examples(page, "sh"))
    found = re.findall(r"^(?:swin-det|torchrun .* -m swin_det) (.*)$", lines, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in found]
