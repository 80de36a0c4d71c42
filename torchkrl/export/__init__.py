"""A policy as a file that runs without torchkrl."""

from torchkrl.export.exporting import export
from torchkrl.export.formats import FORMATS, check_format, render
from torchkrl.export.shrinking import shrink

__all__ = ["FORMATS", "check_format", "export", "render", "shrink"]
