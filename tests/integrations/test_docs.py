import pytest

from tests.support.pages import ROOT, code_of, run_page

PAGES = [page for page in sorted((ROOT / "docs/integrations").glob("*.md")) if code_of(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path):
    run_page(page, tmp_path)
