"""The manual's code runs, and its links lead somewhere."""

import contextlib
import inspect
import re
import sys
import types
from dataclasses import fields
from pathlib import Path

import pytest

import lightning_shard

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def run_page(page, directory):
    script = types.ModuleType("page")
    sys.modules["page"] = script
    with contextlib.chdir(directory):
        for block in code_in(page):
            exec(compile(block.replace('"__main__"', '"page"'), str(page), "exec"), vars(script))


@pytest.mark.parametrize("page", [page for page in PAGES if code_in(page)], ids=lambda page: page.name)
def test_a_pages_code_runs_from_top_to_bottom(ranks, tmp_path, page):
    ranks(2 if page.name in ("README.md", "tutorial.md") else 1).run(run_page, page, tmp_path)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "examples/README.md"], ids=lambda page: page.name
)
def test_links_lead_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_notes_and_files_that_are_cited_exist():
    package = ROOT / "lightning_shard"
    sources = "\n".join(file.read_text() for file in package.rglob("*.py"))
    architecture = (ROOT / "docs/architecture.md").read_text()
    defined = set(re.findall(r'^ *(?:"""|# )?Note \[(.+)\]$', sources, flags=re.MULTILINE))
    unwrapped = re.sub(r"\s*\n\s*(# )?", " ", sources + architecture)
    assert set(re.findall(r"Note \[(.+?)\]", unwrapped)) - defined == {"..."}
    paths = re.findall(r"`([\w/]+\.py|[\w/]+/)`", architecture)
    assert [path for path in paths if not (package / path).exists() and not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_api_page_has_every_name_and_option():
    options = list(inspect.signature(lightning_shard.ShardedEmbeddingStrategy).parameters)[:-1]
    names = [*lightning_shard.__all__, *options, *(field.name for field in fields(lightning_shard.TableOptions))]
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in names if f"`{name}" not in text] == []
