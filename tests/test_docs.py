"""Checks that links, anchors and paths in the manual, and the pages that source names, exist."""

import os
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = "clients|cmake|common|deploy|docs|grammar|kernels|proto|scheduler|scripts|tests|worker"
GENERATED = {"__pycache__", "build", "seeds"}


def source_files():
    yield from (ROOT / name for name in ("README.md", "CHANGELOG.md", "run", ".ci/run"))
    for top in FOLDERS.split("|"):
        for folder, subfolders, names in os.walk(ROOT / top):
            subfolders[:] = [
                name for name in subfolders if name not in GENERATED and name[0] != "."
            ]
            yield from (Path(folder, name) for name in names)


FILES = list(source_files())
PAGES = [file for file in FILES if file.suffix == ".md"]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The anchors that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Its relative links."""
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def resolves(link, file):
    path, _, anchor = link.partition("#")
    target = file.parent / path if path else file
    return target.exists() and (not anchor or anchor in anchors(target))


def repository_paths(page):
    """The paths in its code spans and blocks that start at one of the repository's folders."""
    code = " ".join(re.findall(r"^```.*?^```|`[^`]+`", page.read_text(), re.M | re.S))
    paths = re.findall(rf"(?<![\w/.-])(?:\./)?((?:{FOLDERS})/[\w/.-]*)", code)
    return [path for path in paths if "NAME" not in path]


def path_exists(path):
    """A module, which is a header and its source, may be named without a suffix."""
    return (ROOT / path).exists() or any((ROOT / path).parent.glob(Path(path).name + ".*"))


def assert_all_hold(checks):
    assert checks, "found nothing to check"
    assert [f"{file.relative_to(ROOT)}: {name}" for file, name, holds in checks if not holds] == []


def test_links_and_their_anchors_exist():
    assert_all_hold([(page, link, resolves(link, page)) for page in PAGES for link in links(page)])


def test_repository_paths_exist():
    assert_all_hold(
        [(page, path, path_exists(path)) for page in PAGES for path in repository_paths(page)]
    )


def test_pages_that_source_names_exist():
    assert_all_hold(
        [
            (file, link, resolves(link, ROOT / "README.md"))
            for file in FILES
            for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text(errors="ignore"))
        ]
    )


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in links(ROOT / "README.md")}
    assert_all_hold([(page, "not listed", page in listed) for page in ROOT.glob("docs/*.md")])
