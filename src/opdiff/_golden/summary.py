"""What became of the goldens in a pytest run, as plain data that xdist's workers can send."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from opdiff._golden.files import NAME_MARK


@dataclass
class Tally:
    """Paths are relative to the goldens' folder. An owner is a test, by the path of its golden."""

    checks: list[tuple[str, str, dict[str, int]]] = field(default_factory=list)
    owners: list[str] = field(default_factory=list)
    passed: list[str] = field(default_factory=list)
    whole_modules: list[str] = field(default_factory=list)

    def add(self, file: str, status: str, skipped: dict[str, int]) -> None:
        self.checks.append((file, status, skipped))

    def merge(self, other: dict[str, list[Any]]) -> None:
        for name, entries in other.items():
            getattr(self, name).extend(entries)

    def unused(self, folder: Path, root: Path, is_update: bool) -> list[str]:
        """A golden whose test was skipped, was deselected or failed is not known to be unused."""
        modules = set(self.whole_modules)
        if self.owners or self.checks or is_update:
            files = list(folder.rglob("*.h5"))
        else:  # the folder may be another tool's, so look only where goldens of these tests lie
            files = [file for module in modules for file in (folder / module).glob("*.h5")]
            files = [file for file in files if file.name.lower().startswith("test")]
        used = {file for file, _, _ in self.checks}
        undecided, passed = set(self.owners) - set(self.passed), set(self.passed)
        found = []
        for file in sorted(path.relative_to(folder).as_posix() for path in files):
            module, name = PurePosixPath(file).parent, PurePosixPath(file).stem
            owner = f"{module}/{name.partition(NAME_MARK)[0]}"
            is_known = owner in passed or str(module) in modules
            is_orphan = not (root / f"{module}.py").exists() and not is_known
            if file not in used and owner not in undecided and (is_known or is_orphan):
                found.append(file)
        return found

    def lines(self, unused: list[str], folder: Path) -> list[str]:
        latest = {file: status for file, status, _ in self.checks} | dict.fromkeys(unused, "unused")
        counts = Counter(latest.values())
        if not counts:
            return []
        order = ("matched", "written", "failed", "unfinished", "unused")
        lines = [", ".join(f"{counts[status]} {status}" for status in order if counts[status])]
        for status in order[1:]:
            files = sorted(file for file in latest if latest[file] == status)
            lines += (f"{status}: {folder / file}" for file in files)
        skipped: Counter[str] = Counter()
        for _, status, reasons in self.checks:
            skipped.update(reasons if status == "matched" else {})
        if skipped:
            listed = ", ".join(f"{count:,} ({reason})" for reason, count in sorted(skipped.items()))
            lines.append(f"Ops not compared in those that matched: {listed}.")
        if counts["unfinished"]:
            lines.append("An unfinished golden's test did not pass, so it was left as it was.")
        if unused:
            lines.append("No test uses the unused ones. opdiff never deletes a golden.")
        return lines
