"""The data model and the trace file."""

from opdiff._trace.model import Frame, Layout, Op, Result, Value, Version
from opdiff._trace.reader import Trace

__all__ = ["Frame", "Layout", "Op", "Result", "Trace", "Value", "Version"]
