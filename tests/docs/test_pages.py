"""The Python blocks of the README and the docs run as printed. Those of one page share their names.

Without a GPU, a block with `device="cuda"` is only compiled.
The pages' links lead somewhere, and together they stay short.
"""

import re
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
OPTIONAL = {"dgl", "matplotlib", "pandas", "scipy", "torch_geometric", "triton"}
# What a newcomer can read in one sitting. Tables and code count, as they do for `wc -w`.
MAX_WORDS = 14_000


def blocks(text):
    """Each block's code, moved down to its line in the page so that tracebacks point there."""
    found = re.finditer(r"^( *)```python\n(.*?)^\1```", text, re.DOTALL | re.MULTILINE)
    return ["\n" * text.count("\n", 0, block.start(2)) + textwrap.dedent(block[2]) for block in found]


def run(page):
    names = {"__name__": "page"}
    try:
        for code in blocks(page.read_text(encoding="utf-8")):
            program = compile(code, str(page), "exec")
            if 'device="cuda"' not in code or torch.cuda.is_available():
                exec(program, names)
    except ImportError as error:
        # An optional import may be reported by an ImportError of our own, raised from the first.
        missing = {(getattr(e, "name", None) or "").partition(".")[0] for e in (error, error.__cause__)}
        if missing & OPTIONAL:
            pytest.skip(f"{page.name} needs {', '.join(missing & OPTIONAL)}")
        raise


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p.read_text("utf-8"))], ids=lambda p: p.name)
def test_the_page_runs(page, tmp_path, monkeypatch, request):
    if "import dgl" in page.read_text("utf-8"):
        request.getfixturevalue("dgl")
    monkeypatch.chdir(tmp_path)
    run(page)


@pytest.mark.parametrize(
    ("code", "error"), [("1 / zero", ZeroDivisionError), ("import fastgat.nothing", ModuleNotFoundError)]
)
def test_a_mistake_in_a_later_indented_block_fails(tmp_path, code, error):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nzero = 0\n```\n\n- item\n  ```python\n  {code}\n  ```\n")
    with pytest.raises(error):
        run(page)


def test_the_manual_can_be_read_in_a_sitting():
    words = {page.name: len(page.read_text("utf-8").split()) for page in PAGES}
    assert sum(words.values()) <= MAX_WORDS, words


def prose(page: Path) -> str:
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page: Path) -> set[str]:
    """A heading's anchor is its words in lower case, without punctuation, joined by hyphens."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=lambda p: p.name)
def test_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_link_to_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `Graph`, cached\n[a](#the-graph-cached) [b](page.md#graph) [c](other.md)\n")
    assert broken_links(page) == ["page.md#graph", "other.md"]
