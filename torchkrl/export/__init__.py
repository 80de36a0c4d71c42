"""A policy as a file that runs without torchkrl."""

from torchkrl.export.formats import FORMATS, check_format, render
from torchkrl.export.shrink import shrink

__all__ = ["FORMATS", "check_format", "render", "shrink"]
