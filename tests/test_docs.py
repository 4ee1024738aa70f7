"""The code in the docs runs, and their links lead somewhere."""

import re

import pytest

from tests.support.pages import ROOT, code_of, run_page

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ALL_PAGES = [*PAGES, ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*/*.md")), *sorted(ROOT.glob("spec/**/*.md"))]
# The code of docs/integrations/ is run in tests/integrations, and the tutorial's in tests/torch.
SCRIPTS = [page for page in PAGES if code_of(page) and page.name != "tutorial.md"]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", SCRIPTS, ids=name_of)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path):
    code = code_of(page)
    for library in ("torch", "safetensors", "lightning", "accelerate"):
        if re.search(rf"^(import|from) {library}\b", code, re.MULTILINE):
            pytest.importorskip(library)
    run_page(page, tmp_path)


@pytest.mark.parametrize("page", ALL_PAGES, ids=name_of)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], anchor


def test_the_index_leads_to_every_page():
    linked = set(re.findall(r"\]\(([^)#]+)", (ROOT / "docs/README.md").read_text()))
    pages = {str(page.relative_to(ROOT / "docs")) for page in ROOT.glob("docs/**/*.md")}
    assert pages - linked == {"README.md"}
