"""Figures of runs."""

from torchkrl.plots.run import draw_run

__all__ = ["draw_run"]
