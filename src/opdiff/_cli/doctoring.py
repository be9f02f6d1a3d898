"""`opdiff doctor`."""

from typing import Annotated

import typer

from opdiff._cli.options import Imports
from opdiff._printable import printable

_ADVICE = (
    "A failure may be opdiff's or the device's own: a report that names a kernel points to the "
    "device. Please paste all of this into a bug report."
)


def doctor(
    target: Annotated[
        str | None,
        typer.Argument(
            help="Such as cuda:1, npu+autocast-bf16 or cuda+inductor. By default, this machine's "
            "accelerator, or else the CPU.",
            show_default=False,
        ),
    ] = None,
    imports: Imports = None,
) -> None:
    """Test opdiff on a device, and print what works. Exits with 1 if anything does not."""
    from opdiff._doctor.visit import FAILED, Outcome, visit

    failures = []
    for news in visit(target, imports or []):
        if isinstance(news, Outcome):
            failures += [news] * (news.word == FAILED)
            print(f"| {news.title} | {news.word} | {news.remark} |", flush=True)
        else:
            settings = "; ".join(f"{name} {item}" for name, item in news.environment.items())
            print(printable(f"opdiff doctor {news.target}"), printable(settings), sep="\n\n")
            print("\n| Check | Result | |\n|---|---|---|", flush=True)
    firsts = {each.details: each for each in reversed(failures)}  # one fault fails many checks
    for failure in (each for each in failures if each.details and firsts[each.details] is each):
        lines = map(printable, failure.details.splitlines())
        print(f"\n{failure.title}:\n\n```", *lines, "```", sep="\n")
    if failures:
        print(f"\n{_ADVICE}")
        raise typer.Exit(1)
