"""The manual's pages, and the code on them."""

import re

from support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
ADAPTER_PAGES = [f"docs/{name}.md" for name in ("minari", "pettingzoo", "sb3", "torchrl")]
RELEASED = ROOT / "tests/fixtures/manual-0.2"  # only the code of its pages
ADDRESS = r"(localhost|replay\.example)(:50051)?"


def code(text, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def script_of(page, address="localhost:50051"):
    """All of a page's Python, in order, talking to the service at `address`."""
    return re.sub(f'"{ADDRESS}"', repr(address), code((ROOT / page).read_text(), "python"))
