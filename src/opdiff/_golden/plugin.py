"""The pytest plugin. Every pytest run loads it, so torch is imported only when a test uses it."""

import os
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from opdiff._errors import OpdiffError
from opdiff._golden.files import NAME_MARK, safe_name, stem_of
from opdiff._golden.summary import Tally

if TYPE_CHECKING:
    from opdiff._golden.checking import Golden

_FOLDERS = {
    "golden": ("golden", "the folder of the goldens"),
    "candidate": ("opdiff-candidates", "the folder for the traces of runs that fail their golden"),
}


class Goldens:
    """The value of the `op_golden` fixture."""

    def __init__(self, session: "_Session", item: pytest.Item) -> None:
        self._session = session
        self._owner = session.owner_of(item)
        self._checks: dict[Path, Golden] = {}
        self._unnamed = 0
        self._has_passed = True

    def __call__(
        self,
        name: str | None = None,
        *,
        rtol: float | None = None,
        atol: float | None = None,
        level: str = "sketch",
        modules: str | Sequence[str] | None = None,
    ) -> "Golden":
        """`name` tells a test's goldens apart. For the other options, see `opdiff.golden`."""
        __tracebackhide__ = True
        from opdiff._golden.checking import Golden, Options, Setting

        options, session = Options.checked(rtol, atol, level, modules), self._session
        if name is None:
            self._unnamed += 1
            suffix = f"{NAME_MARK}{self._unnamed}" * (self._unnamed > 1)
        elif isinstance(name, str) and name:
            suffix = NAME_MARK + safe_name(name)
        else:
            raise OpdiffError(f"A golden's name must be some text, but is {name!r}.")
        file = Path(f"{self._owner}{suffix}.h5")
        if file in self._checks:
            raise OpdiffError(
                f"This test has a golden named {name or str(self._unnamed)!r} already."
            )
        advice = "run pytest with --opdiff-update"
        candidate = session.candidates / file
        setting = Setting(session.root.resolve(), session.update, advice, candidate, False)
        check = self._checks[file] = Golden(session.folder / file, options, setting)
        return check

    def _conclude(self, report: pytest.TestReport) -> None:
        """Only now, after teardown, is it known that the test failed for no other reason."""
        tally = self._session.tally
        for file, check in self._checks.items():
            try:
                (check.commit if self._has_passed else check.discard)()
            except OpdiffError as error:
                report.outcome, report.longrepr = "failed", str(error)
            skipped = check.report.coverage.skipped if check.report else {}
            tally.add(file.as_posix(), check.status or "unfinished", dict(skipped))
        if self._has_passed:
            tally.passed.append(self._owner)


_GOLDENS = pytest.StashKey[Goldens]()


class _Session:
    """The hooks of one pytest run."""

    def __init__(self, config: pytest.Config) -> None:
        self.root = config.rootpath
        self.update: bool = config.getoption("opdiff_update")
        self.folder, self.candidates = (_folder(config, kind) for kind in _FOLDERS)
        if self.candidates.is_relative_to(self.folder):
            raise pytest.UsageError(
                f"opdiff: the candidates' folder {self.candidates} must lie outside the goldens' "
                f"folder {self.folder}."
            )
        self.tally = Tally()
        self._config = config
        self._items: list[pytest.Item] = []

    def owner_of(self, item: pytest.Item) -> str:
        """The path of a test's first golden within the folder, without `.h5`."""
        inside = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        return f"{self._module_of(item.path)}/{stem_of([*inside, item.name])}"

    def _module_of(self, path: Path) -> str:
        inside = path.relative_to(self.root) if path.is_relative_to(self.root) else Path(path.name)
        return inside.with_suffix("").as_posix()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self._items = list(items)  # before any is deselected

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if goldens := item.stash.get(_GOLDENS, None):
            goldens._has_passed &= report.passed and not hasattr(report, "wasxfail")
            if report.when == "teardown":
                del item.stash[_GOLDENS]
                goldens._conclude(report)

    def pytest_sessionfinish(self) -> None:
        if self.folder.is_dir():
            self._note_collection()
        if (output := getattr(self._config, "workeroutput", None)) is not None:
            output["opdiff"] = vars(self.tally)

    def _note_collection(self) -> None:
        """Which goldens the collected tests may own, and in which files that is all the tests."""
        config = self._config
        picked = (argument.partition("::") for argument in config.args)
        in_part = {config.invocation_params.dir / file for file, has_test, _ in picked if has_test}
        in_part = {Path(os.path.normpath(path)) for path in in_part}
        if not config.getoption("lf", default=False):
            whole = {item.path for item in self._items} - in_part
            self.tally.whole_modules += map(self._module_of, whole)
        for item in self._items:
            if "op_golden" in getattr(item, "fixturenames", ()):
                self.tally.owners.append(self.owner_of(item))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """With pytest-xdist, the workers run the tests and this process reports."""
        self.tally.merge(getattr(node, "workeroutput", {}).get("opdiff", {}))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._config.getoption("collectonly"):
            unused = self.tally.unused(self.folder, self.root, self.update)
            if lines := self.tally.lines(unused, self._shown(self.folder)):
                terminalreporter.section("opdiff goldens")
                for line in lines:
                    terminalreporter.line(line)

    def _shown(self, path: Path) -> Path:
        start = self._config.invocation_params.dir
        return path.relative_to(start) if path.is_relative_to(start) else path


_SESSION = pytest.StashKey[_Session]()


def _folder(config: pytest.Config, kind: str) -> Path:
    """From the command line it is relative to the working folder, and else to the root."""
    if given := config.getoption(f"opdiff_{kind}_dir"):
        return Path(os.path.normpath(config.invocation_params.dir / given))
    return Path(os.path.normpath(config.rootpath / config.getini(f"opdiff_{kind}_dir")))


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("opdiff", "numeric goldens")
    group.addoption(
        "--opdiff-update",
        action="store_true",
        help="write the goldens that are missing or no longer match, from tests that pass",
    )
    for kind, (default, meaning) in _FOLDERS.items():
        group.addoption(f"--opdiff-{kind}-dir", metavar="DIR", help=meaning)
        parser.addini(f"opdiff_{kind}_dir", f"{meaning} (default: {default})", default=default)


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_SESSION] = _Session(config)
    config.pluginmanager.register(config.stash[_SESSION], "opdiff-session")


@pytest.fixture
def op_golden(request: pytest.FixtureRequest) -> Goldens:
    """Check the torch ops in a `with op_golden():` block against a golden file.

    `pytest --opdiff-update` writes it. Options: name, rtol, atol, level and modules.
    """
    goldens = request.node.stash[_GOLDENS] = Goldens(request.config.stash[_SESSION], request.node)
    return goldens
