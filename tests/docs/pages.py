"""The examples and links in the manual."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("[dw]*/*.md"))]

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_OUTPUT = re.compile(r"\n+```text\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Example:
    language: str
    text: str
    output: str | None
    """The `text` block that follows at once, if any. In it, `...` stands for anything."""


def examples(page):
    text, found = page.read_text(), []
    for block in _BLOCK.finditer(text):
        output = _OUTPUT.match(text, block.end())
        found.append(Example(*block.groups(), output and output[1]))
    return [each for each in found if each.language in ("sh", "python")]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def anchors(page):
    """As GitHub makes them from headings."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
