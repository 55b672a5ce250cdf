"""The manual's generated pages, links and source paths agree with the repository."""

import re
import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT

PAGES = [
    *sorted((REPOSITORY_ROOT / "docs").rglob("*.md")),
    *(REPOSITORY_ROOT / name for name in ("README.md", "CHANGELOG.md", "jobs/sample/README.md")),
]
CODE_BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
SOURCE_PATH = re.compile(
    r"(?<![\w/.])(?:eco_dist|launcher|tests|benchmarks|scripts|jobs|configs|deploy|docs|\.ci)/[\w./-]*[\w/]"
)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY_ROOT)))


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def find_relative_links(page):
    """Return the (target path, anchor) of each link in `page` that is not a URL."""
    links = [link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", read_prose(page)) if "://" not in link]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in links]


def find_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_generated_pages_are_current():
    command = [sys.executable, REPOSITORY_ROOT / "scripts" / "generate-reference", "--check"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@for_each_page
def test_relative_links_and_anchors_resolve(page):
    broken_links = [
        f"{target}#{anchor}"
        for target, anchor in find_relative_links(page)
        if not target.exists() or (anchor and anchor not in find_anchors(target))
    ]
    assert broken_links == []


@for_each_page
def test_source_paths_exist(page):
    text = page.read_text()
    # A page may ask the reader to create a file.
    paths = set(SOURCE_PATH.findall(text)) - set(re.findall(r"Save this as\s`([^`]+)`", text))
    assert sorted(path for path in paths if not (REPOSITORY_ROOT / path).exists()) == []


def test_readme_links_to_every_page():
    readme = REPOSITORY_ROOT / "README.md"
    assert set(PAGES) - {target for target, _ in find_relative_links(readme)} == {
        readme,
        REPOSITORY_ROOT / "jobs" / "sample" / "README.md",
    }
