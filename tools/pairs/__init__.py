"""Pretrained models, each run in two ways. A line that ends in `# bug: NAME` has that bug."""
