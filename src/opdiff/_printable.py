"""A trace may come from anyone, so control characters in its text are shown, not obeyed."""

# Joiners and spaces that Python calls unprintable, but that Persian, French or Japanese needs.
_SPELLING = "\u200c\u200d\u00a0\u202f\u3000"


def printable(text: object) -> str:
    if (whole := str(text)).isprintable():
        return whole
    return "".join(
        c if c.isprintable() or c in _SPELLING else c.encode("unicode_escape").decode()
        for c in whole
    )
