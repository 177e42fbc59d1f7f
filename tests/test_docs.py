"""The docs' examples run, their commands exist, and their links lead somewhere.

A page's Python blocks are one program, run in an empty folder after `import skate as ray`. A block
that cannot run alone follows a comment, `<!-- not run: the reason -->`, and is only compiled.
"""

import re
import shlex
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"(<!-- not run: [^\n]+ -->\n+)?^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language):
    found = FENCE.findall(page.read_text())
    return [(code, bool(excuse)) for excuse, tag, code in found if tag == language]


def pages_with(language):
    chosen = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pages_with("python")
def test_examples_run(page, start_driver, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for code, _ in blocks(page, "python"):
        compile(code, page.name, "exec")
    program = "\n".join(code for code, excused in blocks(page, "python") if not excused)
    start_driver("import skate as ray\n" + program).finish(timeout=280)


@cache
def help_of(*command):
    line = [sys.executable, "-m", "skate", *command, "--help"]
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@pages_with("sh")
def test_commands_and_their_flags_exist(page):
    lines = "".join(code for code, _ in blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for line in filter(re.compile(r"skate (?!run)").match, lines):
        _, first, *rest = shlex.split(line.partition(" -- ")[0], comments=True)
        for name in first.split("|"):
            text = help_of(name)
            if rest and re.search(rf"^ +{re.escape(rest[0])}\b", text, re.MULTILINE):
                text += help_of(name, rest[0]) if rest[0].isalpha() else ""
            for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", " ".join(rest)):
                assert flag in text, f"`skate {name}` has no {flag}: {line}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "code", FENCE.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{path}#{anchor}"
