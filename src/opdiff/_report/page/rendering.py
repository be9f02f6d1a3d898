"""Fills the templates. Whatever they print is escaped, and has its control characters spelled."""

import base64
import contextlib
import functools
import hashlib
import json
import math
import re
from collections.abc import Iterator
from importlib import resources
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from opdiff._errors import TraceError
from opdiff._findings.wording import number
from opdiff._printable import printable
from opdiff._report import compiled, sentences
from opdiff._report.page import cards
from opdiff._report.page.cards import Card
from opdiff._report.page.drift import Layers, by_layer, over_steps
from opdiff._report.page.packing import packed
from opdiff._report.page.repeats import first_rows
from opdiff._report.page.sightings import compiled_column
from opdiff._report.parts import Part
from opdiff._report.remedies import remedy
from opdiff._report.rows import Rows, findings_of
from opdiff._report.subject import Subject
from opdiff._report.text import counted
from opdiff._version import __version__

_SCRIPTS = ("base", "address", "data", "heat", "plot", "tree", "table", "detail", "main")
_MOST_ROWS = 500_000  # of all ranks together. The first rank is always whole.
_MOST_ROWS_IN_NOTEBOOK = 20_000
_MOST_CARDS = 200


class Shown(NamedTuple):
    """A part, with its table of ops, or with the reason why the page has none."""

    part: Part
    block: str
    obstacle: str = ""
    largest: float = math.nan
    layers: Layers | None = None


def page_html(subject: Subject) -> str:
    return _page(subject, *_gather(subject))


def notebook_html(subject: Subject) -> str:
    """No script or style sheet reaches the notebook's page: the full report is in a sandbox."""
    if sum(len(part.outcome.alignment) for part in subject.parts) <= _MOST_ROWS_IN_NOTEBOOK:
        found, shown = _gather(subject)
        page = _page(subject, found, shown)
    else:
        found, page = _bare_cards(subject), ""
    framed = Markup.escape(page)
    return _render("notebook.html", subject, cards=found, framed=framed)


def figures_of(subject: Subject) -> list[cards.Figure | str]:
    return [card.figure for card in _gather(subject)[0]]


def _bare_cards(subject: Subject) -> list[Card]:
    findings = subject.outcome.findings[:_MOST_CARDS]
    return [Card(f, at, excerpts=list(cards.excerpts(f, {}))) for at, f in enumerate(findings)]


def _gather(subject: Subject) -> tuple[list[Card], list[Shown]]:
    found = _bare_cards(subject)
    order = [finding.rank for finding in subject.outcome.findings]
    parts = sorted(subject.parts, key=lambda part: [*order, part.rank].index(part.rank))
    shown = list(_shown(subject, parts, found))
    _fill_for_single_process(subject, found)
    for card, figure in zip(found, subject.figures, strict=False):
        card.figure = figure
    return found, shown


def _fill_for_single_process(subject: Subject, found: list[Card]) -> None:
    """One that ranks were held against is no part of theirs, but may have findings of its own."""
    own = [card for card in found if not any(findings_of(p, [card.finding]) for p in subject.parts)]
    if own and (path := subject.context.traces.get(side := own[0].finding.side)):
        with contextlib.suppress(TraceError):
            cards.fill(own, Part(subject.outcome, {side: path}).outlined(), subject.context)


def _shown(subject: Subject, parts: list[Part], found: list[Card]) -> Iterator[Shown]:
    room = _MOST_ROWS
    for position, part in enumerate(parts):
        findings = findings_of(part, subject.outcome.findings)
        room -= len(part.outcome.alignment)
        fits = room >= 0 or not position
        left_out = Shown(part, "", "left out to keep the page small. --csv has every rank")
        if not (fits or findings):
            yield left_out
            continue
        try:
            rows = Rows(part.outlined(), findings)
        except TraceError as error:
            yield Shown(part, "", str(error).rstrip("."))
            continue
        own = [card for card in found if findings_of(part, [card.finding])]
        for card, row in zip(own, rows.of_finding, strict=False):
            card.part, card.row = position if fits else None, row
            card.partner = rows.partner(card.finding.side, row)
        if own:
            cards.fill(own, rows.part, subject.context)
        if not fits:
            yield left_out
            continue
        largest = float(np.fmax.reduce(rows.figures["relative_l2"], initial=math.nan))
        gaps = compiled_column(rows, subject.context.traces if part.rank is None else {})
        block = packed(rows, first_rows(rows, findings), gaps)
        yield Shown(part, block, "", largest, by_layer(rows, gaps))


def _page(subject: Subject, found: list[Card], shown: list[Shown]) -> str:
    style = _asset("page.css")
    script = '"use strict";\n{\n' + "\n".join(_asset(f"{name}.js") for name in _SCRIPTS) + "}\n"
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )
    data = {
        "estimated": subject.outcome.estimates is not None,
        "findings": [
            {"part": c.part, "row": c.row, "modules": list(map(printable, c.finding.modules))}
            for c in found
        ],
        "heat": [None if isinstance(card.figure, str) else card.figure.heat for card in found],
    }
    as_json = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    trusted = {"style": Markup(style), "script": Markup(script), "data": Markup(as_json)}
    return _render("page.html", subject, cards=found, shown=shown, policy=policy, **trusted)


def _render(template: str, subject: Subject, **names: Any) -> str:
    verdict, _, rest = sentences.headline(subject.outcome, subject.context).partition(" ")
    names |= {"outcome": subject.outcome, "context": subject.context, "subject": subject}
    return _templates().get_template(template).render(names, verdict=verdict.strip(":"), rest=rest)


def _asset(name: str) -> str:
    return (resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _spelled(item: object) -> object:
    return item if isinstance(item, Markup) else printable(item)


def _prose(sentence: str) -> Markup:
    """Sets `names` as code, and keeps a browser from breaking the line inside 5e-6."""
    forms = "{}", "<code>{}</code>", '<span class="unbroken">{}</span>'
    pieces = enumerate(re.split(r"`([^`]+)`|(?<![\d.])(-?\d[\d.]*e-\d+)", printable(sentence)))
    return Markup().join(Markup(forms[at % 3]).format(piece) for at, piece in pieces if piece)


def _figure(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else number(value).replace("inf", "∞")


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_spelled,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": _figure, "counted": counted, "grouped": "{:,}".format}
    environment.filters["prose"] = _prose
    environment.globals |= {"say": sentences, "compiled": compiled, "remedy": remedy}
    environment.globals |= {"version": __version__, "over_steps": over_steps}
    return environment
