"""Tells the user how to record the suspects of a comparison of sketches in full."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from opdiff._capture.storing import shown_size
from opdiff._findings import Outcome, Side, Zoom
from opdiff._printable import printable


def zoom_advice(outcome: Outcome, traces: Mapping[Side, Path]) -> list[str]:
    """Each command is on one line, however long, so that it can be pasted."""
    if not (outcome.zoom and traces) or (outcome.findings and not outcome.findings[0].is_unsettled):
        return []
    size = shown_size(max(zoom.size for zoom in outcome.zoom.values()))
    aim = "replay the suspects" if outcome.findings else "replay the ops that are least certain"
    lines = [f"  To {aim}, record them in full (about {size} a side), and compare again:"]
    for side, zoom in outcome.zoom.items():
        name = f"{traces[side].stem.removesuffix('.zoom')}.zoom.h5"
        command = _command(zoom, name, overwrite=name == traces[side].name)
        lines.append(printable(f"    {command}  # the {side}"))
    return lines


def _command(zoom: Zoom, name: str, *, overwrite: bool) -> str:
    if zoom.command is None:
        return f"opdiff.record({name!r}, zoom={zoom.ops!r}{', overwrite=True' * overwrite})"
    options = ["-o", name, *["--overwrite"] * overwrite, "--zoom", zoom.ops]
    return shlex.join(["opdiff", "record", *options, *zoom.command])
