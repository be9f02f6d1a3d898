"""Holds compiled code to its eager twin. `docs/compiled.md` gives the method."""
