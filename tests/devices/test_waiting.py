"""Recording on a device waits for it once for many ops, and loses nothing by that."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    line = [sys.executable, Path(__file__).with_name("waiting_program.py")]
    folder = tmp_path_factory.mktemp("waiting")
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(params=["full", "sketch"])
def cases(request, reports):
    return reports[request.param]


def test_ten_times_the_ops_take_no_more_copies_to_the_host(cases):
    assert cases["long"]["coverage"]["compared"] == 10 * cases["short"]["coverage"]["compared"]
    assert cases["long"]["waits"] == cases["short"]["waits"] < 20
    assert cases["long"]["verdict"] == "match"


def test_copies_on_the_device_are_fetched_once_they_fill_their_room(cases):
    assert cases["long"]["waits"] < cases["little room"]["waits"] < 100
    assert cases["little room"]["verdict"] == "match"


def test_what_arrives_late_is_what_the_op_gave(reports):
    for case in ("long", "little room"):
        assert reports["full"][case]["coverage"]["identical"] == 200


@pytest.mark.parametrize("case", ["spoilt at once", "spoilt later"])
def test_a_write_from_outside_is_not_blamed_on_the_op_that_read_it(cases, case):
    assert [finding["op"] for finding in cases[case]["findings"]] == ["opdiff.opaque_write"]


def test_only_the_half_that_outside_code_wrote_is_stored(reports):
    assert reports["full"]["half filled"]["halves"] == [5000, 0]
    assert [cases["half filled"]["verdict"] for cases in reports.values()] == ["match"] * 2
