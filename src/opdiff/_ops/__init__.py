"""What opdiff knows about ops, as data."""
