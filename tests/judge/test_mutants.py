"""A slice of `tools/mutants.py`, and tests of the benchmark itself."""

import ast
import itertools
import math
import tempfile
import traceback

import mutants as command
import pytest
import torch
from mutation import rules, running, scoring, summary
from mutation.mutating import COMPUTATIONS, mutants_of, source_of

import opdiff


def mutant(computation, before, after):
    return next(m for m in mutants_of(computation) if (m.before, m.after) == (before, after))


@pytest.mark.parametrize(
    ("computation", "setting"), list(zip(COMPUTATIONS, itertools.cycle(scoring.SETTINGS)))
)
def test_mutants_diverge_and_unchanged_code_matches(computation, setting):
    cases, named = scoring.sample(computation, 2, seed=0), setting.endswith("bf16")
    outcomes = scoring.score(computation, cases, [setting], named=named)
    assert sum(outcome.case.truth == "differs" for outcome in outcomes) == 2
    assert summary.passes(outcomes), "\n".join(summary.failure_lines(outcomes))


@pytest.mark.parametrize("computation", COMPUTATIONS)
def test_both_sides_agree_in_float64_and_are_healthy_in_bfloat16(computation):
    # transformers computes Llama's norms and rotations in float32, whatever the model's dtype.
    allowed = 1e-6 if computation == "llama" else running.EQUIVALENT_UNDER
    with running.loaded(computation, source_of(computation)) as module:
        expected = running.run(module, "by_hand", torch.float64)
        assert running.gap(expected, running.run(module, "library", torch.float64)) < allowed
        for side in ("library", "by_hand"):
            assert running.gap(expected, running.run(module, side, torch.bfloat16)) < 0.03


def parsed(line):
    return ast.parse(line.strip() + (" pass" if line.endswith(":") else "")).body[0]


def changes_one(old, new, change):
    """Whether the trees are equal but for one expression, which changed as described."""
    if not isinstance(old, ast.AST) or not isinstance(new, ast.AST):
        return False
    if isinstance(old, ast.expr) and (ast.unparse(old), ast.unparse(new)) == change:
        return True
    pairs = itertools.zip_longest(ast.iter_child_nodes(old), ast.iter_child_nodes(new))
    changed = [(a, b) for a, b in pairs if not (a and b) or ast.dump(a) != ast.dump(b)]
    return type(old) is type(new) and len(changed) == 1 and changes_one(*changed[0], change)


@pytest.mark.parametrize("computation", COMPUTATIONS)
def test_each_mutant_is_distinct_and_changes_one_expression(computation):
    lines, mutants = source_of(computation).splitlines(), mutants_of(computation)
    assert len({m.source for m in mutants}) == len({m.id for m in mutants}) == len(mutants) > 100
    for m in mutants:
        pairs = enumerate(zip(lines, m.source.splitlines(), strict=True), 1)
        assert [number for number, (old, new) in pairs if old != new] == [m.line]
        assert m.before != m.after
        assert changes_one(parsed(lines[m.line - 1]), parsed(m.text), (m.before, m.after)), m


def test_every_rule_makes_mutants():
    used = {m.rule for computation in COMPUTATIONS for m in mutants_of(computation)}
    assert used == {rule.__name__ for rule in rules.RULES}


def test_a_traceback_shows_the_mutated_line():
    broken = mutant("gru", "w_ih.T", "w_ih")
    with running.loaded("gru", broken.source) as module:
        with pytest.raises(RuntimeError) as caught:
            running.run(module, "by_hand", torch.float32)
        frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.lineno, frame.line) == (broken.line, broken.text.strip())


@pytest.mark.parametrize(
    ("computation", "before", "after", "truth"),
    [
        ("gru", "1 - update", "update", "differs"),
        ("gru", "y - target", "target - y", "equivalent"),
        ("gru", "w_ih.T", "w_ih", "raises"),
        ("clipping", "norm + 1e-06", "norm", "between"),
        # Only the rounding changes, which is all that the key bias's gradient consists of.
        ("grouped_query", "scores - scores.amax(-1, keepdim=True)", "scores", "equivalent"),
    ],
)
def test_truth_comes_from_float64(computation, before, after, truth):
    [case] = scoring.classify(computation, [mutant(computation, before, after)])
    assert case.truth == truth


def test_counts_shapes_and_non_finite_values_are_differences():
    ones, spoilt = torch.ones(2), torch.tensor([1, math.nan])
    for other in ([], [ones, ones], [ones[None]], [spoilt]):
        assert running.gap([ones], other) == math.inf
    assert running.gap([spoilt], [spoilt]) == 0


def test_what_fails_the_benchmark():
    def outcome(truth, verdict, **more):
        return scoring.Outcome(scoring.Case("gru", truth=truth), "same-fp32", verdict, **more)

    caught, unsure = outcome("differs", "diverged"), outcome("differs", "inconclusive")
    assert summary.passes([outcome("differs", "match", identical=True)])
    assert summary.passes([outcome("equivalent", "diverged"), outcome("unchanged", "match")])
    assert summary.passes([unsure, *[caught] * 100])
    assert not summary.passes([unsure, *[caught] * 99])
    for failure in [("differs", "match"), ("unchanged", "inconclusive"), ("equivalent", "crash")]:
        assert not summary.passes([outcome(*failure), *[caught] * 1000])


def test_a_crash_is_listed_with_options_that_rerun_it(monkeypatch, capsys, tmp_path):
    def compare(reference, candidate):
        raise KeyError("planted")

    monkeypatch.setattr(opdiff, "compare", compare)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert not command.main(["--computations", "rms_norm", "--count=1", "--setting=same-bf16"])
    listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("--only")]
    assert listed[-1].endswith("# crash: KeyError: 'planted'")
    assert not command.main(listed[-1].partition("#")[0].split())
    printed = capsys.readouterr().out
    assert "\n+ " in printed
    assert "Traceback" in printed
    assert not list(tmp_path.rglob("*.h5"))
