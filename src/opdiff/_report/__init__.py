"""The public `Report`, and the functions that make one."""

from opdiff._report.comparing import check, compare
from opdiff._report.report import Report

__all__ = ["Report", "check", "compare"]
