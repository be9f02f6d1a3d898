import itertools
import runpy
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from faults import planted, scaled
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_match, blamed, compare_runs, trace_of

import opdiff
from opdiff._match.align import align
from opdiff._match.align.sequences import common_subsequence, longest_ordered

QUICK = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
X = torch.linspace(-2, 2, 24).view(4, 6)
SCRIPT = """\
import torch

def layer(x):
    x = x @ torch.eye(6, dtype=x.dtype).roll(1, 0)
    return x.tanh()  # here

def main(x):
    for _ in range(3):
        x = layer(x) + 1
"""


def paired(reference, candidate):
    with opdiff.open(reference) as left, opdiff.open(candidate) as right:
        rows = align(left, right)
        pairs = [(left[r], right[c]) for r, c, _ in rows if None not in (r, c)]
        equal = [torch.equal(a.outputs[0], b.outputs[0]) for a, b in pairs]
        return rows, pairs, equal


def load(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return runpy.run_path(str(path))["main"]


def test_another_folder_file_name_and_line_numbers_do_not_matter():
    before = load(Path("old/model.py"), SCRIPT)
    after = load(Path("new/net.py"), "# moved\n\n\n" + SCRIPT.replace("def layer", "\n\ndef layer"))
    fault = planted("tanh", scaled(1e-3), call=1)

    report = opdiff.compare(trace_of(before, X.double()), trace_of(after, X, fault=fault))

    assert blamed(report) == ("aten.tanh", "kernel")
    assert (report.culprit.source.file, report.culprit.source.line) == ("new/net.py", 10)
    assert report.coverage.compared == report.coverage.ops


def test_renamed_functions_and_variables_still_pair():
    renamed = SCRIPT.replace("layer", "block").replace("x", "h")
    traces = [
        trace_of(load(Path(f"v{n}/m.py"), text), X) for n, text in enumerate((SCRIPT, renamed))
    ]
    rows, pairs, equal = paired(*traces)
    assert len(pairs) == len(rows) == 15
    assert all(equal)


@pytest.mark.parametrize("tolerance", [{}, {"rtol": 1e-5, "atol": 1e-6}], ids=len)
@pytest.mark.parametrize("when", ["before", "after"])
def test_extra_pass_on_one_side_is_told_apart_by_its_values(when, tolerance):
    main = load(Path("m/m.py"), SCRIPT)

    def program(extra):
        if extra is not None and when == "before":
            main(extra)
        main(X.double() if extra is None else X)
        if extra is not None and when == "after":
            main(extra)

    assert_match(compare_runs(program, None, X, **tolerance))
    (finding,) = compare_runs(program, None, X.flip(0) * 3, **tolerance).findings
    assert (finding.cause, finding.side) == ("structure", "candidate")
    assert "more often than the reference" in finding.message


def test_steps_marked_on_one_side_only_do_not_derail_it():
    for marked in (False, True):
        with opdiff.record(f"{marked}.h5") as recording:
            x = X
            for _ in range(4):
                x = x.sin() * 2
                if marked:
                    recording.step()
    rows, pairs, equal = paired("False.h5", "True.h5")
    assert len(pairs) == len(rows) == 8
    assert all(equal)


def test_threads_pair_by_the_order_they_were_started_in():
    def work(offset, delay):
        for _ in range(3):
            time.sleep(delay)
            (X + offset).tanh()

    def program(delays):
        threads = [threading.Thread(target=work, args=pair) for pair in enumerate(delays)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(work, range(4), delays * 2))

    report = compare_runs(program, [0, 0.01], [0.01, 0], rtol=0, atol=0)
    assert_match(report)
    assert report.coverage.identical == report.coverage.ops == 36


OPS = [lambda x: x.sin(), lambda x: x + 1, lambda x: x * 1.5, lambda x: x.roll(1)]
EXTRAS = [lambda x: x.sum(), lambda x: x.t()[0], lambda x: x.half(), lambda x: (x - 7).sin()]


@settings(QUICK, max_examples=40)
@given(
    st.lists(st.sampled_from(OPS), min_size=1, max_size=25),
    st.lists(st.dictionaries(st.integers(0, 24), st.sampled_from(EXTRAS)), min_size=2, max_size=2),
)
def test_extra_ops_never_disturb_the_shared_ones(ops, extras):
    def program(added):
        x = X
        for place, op in enumerate(ops):
            if place in added:
                added[place](x)
            x = op(x)

    rows, pairs, equal = paired(*(trace_of(program, added) for added in extras))

    shared = [same for (a, _), same in zip(pairs, equal, strict=True) if "OPS" in a.source.code]
    assert shared == [True] * len(ops)
    for side in (0, 1):
        indices = [row[side] for row in rows if row[side] is not None]
        assert indices == sorted(set(indices))


def longest_common_length(a, b):
    lengths = [0] * (len(b) + 1)
    for item in a:
        previous = lengths.copy()
        for j, other in enumerate(b, 1):
            lengths[j] = previous[j - 1] + 1 if item == other else max(previous[j], lengths[j - 1])
    return lengths[-1]


def is_ordered(matches):
    return all(a < c and b < d for (a, b), (c, d) in itertools.pairwise(matches))


@QUICK
@given(st.lists(st.integers(0, 3)), st.lists(st.integers(0, 3)))
def test_common_subsequence_is_a_longest_one(a, b):
    matches = common_subsequence(a, b)
    assert is_ordered(matches) and all(a[i] == b[j] for i, j in matches)
    assert len(matches) == longest_common_length(a, b)


@QUICK
@given(st.permutations(range(12)))
def test_longest_ordered_drops_the_fewest_crossing_matches(order):
    kept = longest_ordered(list(enumerate(order)))
    assert is_ordered(kept) and set(kept) <= set(enumerate(order))
    assert len(kept) == longest_common_length(order, sorted(order))


def test_very_long_sequences_with_few_edits_pair_fully():
    a = [n % 97 for n in range(120_000)]
    b = [*a[:50_000], *[-1] * 300, *a[50_000:]]
    assert len(common_subsequence(a, b)) == len(a)
