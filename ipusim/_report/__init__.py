"""Whether a program fits and how fast it would be, as text, JSON, CSV, a trace or a page."""

from ipusim._report.build import build_report
from ipusim._report.report import Report

__all__ = ["Report", "build_report"]
