"""The one driver. It runs the stages, and decides the verdict from the three claims."""
