"""Every hook into torch's compiler stack. `docs/compiled.md` says what they are for."""
