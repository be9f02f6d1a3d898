"""The report as one self-contained web page, and as a notebook's output."""

from opdiff._report.page.rendering import figures_of, notebook_html, page_html

__all__ = ["figures_of", "notebook_html", "page_html"]
