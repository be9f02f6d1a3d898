"""The commands and examples in the manual run, and print what it shows."""

import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from distributed_support import torchrun
from forking import forked_command
from support import ROOT

from opdiff._ops import registry

shows_a_bug_of_2_13 = pytest.mark.skipif(
    not torch.__version__.startswith("2.13."), reason="it shows a bug of 2.13"
)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def outline(output):
    """Last digits, and so the ranking of close shares, vary with the CPU."""
    output = re.sub(r"\S*opdiff-\w+/", "", output)
    output = re.sub(r"(?m)^ +\d+%.*\n", "", output)
    return " ".join(re.sub(r"\d[\d.,e-]*", "0", output).split())


def commands(page):
    """Each command on the page's own files, with the output that is shown, if any is."""
    text = (ROOT / page).read_text()
    for language, block in re.findall(r"```(console|sh)\n(.*?)```", text, re.DOTALL):
        if language == "console":
            yield from (entry.partition("\n")[::2] for entry in re.split(r"(?m)^\$ ", block)[1:])
        elif "examples/" in block or "torchrun" in block:
            yield from ((line, None) for line in block.splitlines())


def run(line):
    launcher, *words = shlex.split(line, comments=True)
    return torchrun(words[2], *words[3:]) if launcher == "torchrun" else forked_command(*words)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/devices.md",
        pytest.param("docs/implementations.md", marks=pytest.mark.slow),
        pytest.param("docs/compiled.md", marks=[pytest.mark.slow, shows_a_bug_of_2_13]),
        pytest.param("docs/distributed.md", marks=pytest.mark.slow),
        pytest.param("docs/scale.md", marks=pytest.mark.slow),
    ],
)
def test_commands_print_what_the_page_shows(page, monkeypatch, inductor):
    shutil.copytree(ROOT / "examples", "examples")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tools"), prepend=os.pathsep)
    entries = list(commands(page))
    assert entries
    for line, shown in entries:
        done = run(line)
        diverges = "DIVERGED" in done.stdout and line != "opdiff demo"
        assert done.returncode == diverges, (line, done.stderr)
        if shown:
            pieces = (re.escape(outline(piece)) for piece in re.split(r"(?m)^\.\.\.$", shown))
            assert re.fullmatch(".*".join(pieces), outline(done.stdout)), (line, done.stdout)
        for advised in re.findall(r"(?m)^    (opdiff record .*)", done.stdout):
            assert run(advised).returncode == 0
    for trace in Path().glob("*.h5"):
        trace.unlink()


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("comparing.md", marks=pytest.mark.slow),
        "compiled.md",
        "custom-ops.md",
        "implementations.md",
    ],
)
def test_python_example_prints_what_the_page_shows(page, capsys):
    page = f"docs/{page}"
    Path("example.py").write_text("\n".join(blocks(page, "python")))
    try:
        runpy.run_path("example.py", run_name="__main__")
    finally:
        registry.REGISTERED.clear()
    assert capsys.readouterr().out == "".join(blocks(page, "text"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name} links to {name}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {name}#{anchor}"
