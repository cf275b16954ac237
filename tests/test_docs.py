"""Every code block of the README and the docs runs as written, page by page, in an empty folder.

A page's Python blocks share their names. A block after `<!-- not run: reason -->` is left out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# Their commands need a GPU or a download.
NOTHING_TO_RUN = {"developing", "reproducing"}
QUICK = {"README", "own-images", "model", "kernels"}
LANGUAGES = {"python", "bash", "text", "yaml", "json", "csv", "toml"}


def blocks(page):
    text = re.sub(r"<!-- not run: (.+) -->\n+```", "```skip", page.read_text())
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.M | re.S)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def runs_something(page):
    return any(language in ("python", "bash") for language, _ in blocks(page))


@pages
def test_a_page_has_code_that_runs_unless_it_is_listed_as_having_none(page):
    assert {language.removeprefix("skip") for language, _ in blocks(page)} <= LANGUAGES, "a block names no language"
    assert runs_something(page) != (page.stem in NOTHING_TO_RUN)


def case_of(page):
    return pytest.param(page, id=page.name, marks=[] if page.stem in QUICK else [pytest.mark.slow])


@pytest.mark.parametrize("page", [case_of(page) for page in PAGES if runs_something(page)])
def test_code_blocks_run(page, tmp_path):
    lines = ["import subprocess"]
    for language, code in blocks(page):
        if language == "python":
            lines.append(code)
        elif language == "bash" and re.fullmatch(r"(chvit [\w ./=,:-]+\n)+", code):  # spares each an import of torch
            for line in code.splitlines():
                lines.append(
                    f"from chvit.cli.app import app\nassert not app({line.split()[1:]}, standalone_mode=False)"
                )
        elif language == "bash":
            lines.append(f"subprocess.run(['bash', '-euo', 'pipefail', '-c', {code!r}], check=True)")
    for folder in "bench", "configs", "examples":  # What a reader in a clone would have at hand.
        (tmp_path / folder).symlink_to(ROOT / folder)
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "CHVIT_DEBUG")}
    environment["CHVIT_CACHE_DIR"] = str(tmp_path / "cache")
    environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(lines)], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


@pages
def test_links_lead_somewhere_and_the_readme_lists_the_page(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`.*?`", "", prose(page))):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", prose(linked), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
