"""Scores and training history -> one report.html, and its plots as pictures."""

from faster_rcnn.report.page import write_report

__all__ = ["write_report"]
