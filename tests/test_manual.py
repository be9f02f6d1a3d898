"""The commands and examples in the manual run, and print what it shows."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from support import ROOT, command

from opdiff._ops import registry


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def outline(output):
    """Last digits, and so the ranking of close shares, vary with the CPU."""
    output = re.sub(r"\S*opdiff-\w+/", "", output)
    output = re.sub(r"(?m)^ +\d+%.*\n", "", output)
    return re.sub(r"\d[\d.,e-]*", "0", output).split()


DEMO, EXAMPLE = blocks("README.md", "console")


@pytest.mark.parametrize(
    "session", [DEMO, pytest.param(EXAMPLE, marks=pytest.mark.slow)], ids=["demo", "example"]
)
def test_readme_shows_real_output(session):
    shutil.copytree(ROOT / "examples", "examples")
    for entry in session.split("$ opdiff ")[1:]:
        line, _, shown = entry.partition("\n")
        done = command(*shlex.split(line))
        assert (done.returncode, done.stderr) == (0, "")
        assert outline(done.stdout) == outline(shown)
    for trace in Path().glob("*.h5"):
        trace.unlink()


@pytest.mark.slow
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it shows a bug of 2.13")
def test_the_compiler_bug_goes_from_symptom_to_reproducer():
    shutil.copytree(ROOT / "examples", "examples")
    for entry in "".join(blocks("docs/compiled.md", "console")).split("$ opdiff ")[1:]:
        line, _, shown = entry.partition("\n")
        assert outline(command(*shlex.split(line)).stdout) == outline(shown)


@pytest.mark.parametrize(
    "page", ["docs/comparing.md", "docs/custom-ops.md", "docs/passes.md", "docs/profiles.md"]
)
def test_python_example_prints_what_the_page_shows(page, capsys):
    Path("example.py").write_text("\n".join(blocks(page, "python")))
    try:
        runpy.run_path("example.py", run_name="__main__")
    finally:
        registry.REGISTERED.clear()
    assert capsys.readouterr().out == "".join(blocks(page, "text"))


def test_links_lead_to_files():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
