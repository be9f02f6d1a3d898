"""Links the values of two runs: by sequence and stack, and then by value."""
