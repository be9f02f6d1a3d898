"""The parts of `tools/fuzz.py`: sound inputs, ways to spoil them, and capped processes."""
