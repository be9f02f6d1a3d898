"""What is known of two values: how far apart they are, and how surely."""
