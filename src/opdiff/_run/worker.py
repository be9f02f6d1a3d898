"""The entry point of a process that records one side."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if __spec__ is None:  # run by its path, so this folder would shadow a user's `models.py`
        del sys.path[0]

    from opdiff._run.job import serve

    sys.exit(serve(Path(sys.argv[1])))
