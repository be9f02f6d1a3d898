"""The errors that opdiff raises on purpose. The command line prints them and exits with 2."""


class OpdiffError(Exception):
    """opdiff could not do what was asked. The message names the cause."""


class TraceError(OpdiffError):
    """A file is missing, damaged, or not a trace that this version can read."""
