"""Output: colour and progress on a terminal, plain text anywhere else."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from opdiff._printable import printable

_PAUSE = 0.05  # seconds between updates of a progress bar
_VERDICT_STYLES = {"MATCH": "bold green", "DIVERGED": "bold red", "INCONCLUSIVE": "bold yellow"}


def complain(error: object) -> None:
    shown = "\n".join(map(printable, str(error).split("\n")))
    print(f"opdiff: error: {shown}", file=sys.stderr)


def remark(text: str) -> None:
    print(f"opdiff: {printable(text)}", file=sys.stderr, flush=True)


def print_lines(lines: Iterable[str]) -> None:
    with _patient_output():
        for line in lines:
            print(line)


def print_file(pieces: Iterable[str]) -> None:
    """The bytes that the file would have had, whatever the terminal's encoding."""
    with _patient_output():
        sys.stdout.buffer.writelines(piece.encode() for piece in pieces)


@contextlib.contextmanager
def _patient_output() -> Iterator[None]:
    """A reader that leaves early, as `head` does, must not change the exit status."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def print_report(text: str) -> None:
    if not sys.stdout.isatty():
        print_lines([text])
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)
    for verdict, style in _VERDICT_STYLES.items():
        styled.highlight_regex(rf"\A{verdict}", style)
    styled.highlight_regex(r"(?<=\n\n)  \w+\.\w+.*\n.*", "bold")
    Console(soft_wrap=True).print(styled)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda _stage, _done, _total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    shown, due = "", 0.0

    def advance(stage: str, done: int, total: int) -> None:
        """Each stage has its own pace, and so its own estimate of the time left."""
        nonlocal shown, due
        if stage != shown:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(shown := stage, completed=done, total=total)
            bar.start()
        elif (now := time.monotonic()) > due:
            due = now + _PAUSE
            bar.update(bar.task_ids[0], completed=done, total=total)

    try:
        yield advance
    finally:
        bar.stop()
