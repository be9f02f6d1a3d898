"""The parts of `tools/mutants.py`: computations written twice, their mutants, and the score."""
