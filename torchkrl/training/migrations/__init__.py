"""Older checkpoint formats, brought up to date as plain dicts. Each file starts from one format."""

from torchkrl.training.migrations.format1 import from_format_1
from torchkrl.training.migrations.format2 import from_format_2

# Entry n - 1 changes a checkpoint of format n into one of format n + 1, in place.
MIGRATIONS = [from_format_1, from_format_2]
