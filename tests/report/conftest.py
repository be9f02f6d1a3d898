import functools

import pytest
from support import call_cli


@pytest.fixture
def cli(capfd, monkeypatch):
    return functools.partial(call_cli, capfd, monkeypatch)
