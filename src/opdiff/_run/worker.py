"""The entry point of a process that records one side."""

import sys
from pathlib import Path

from opdiff._run.job import serve

if __name__ == "__main__":
    sys.exit(serve(Path(sys.argv[1])))
