"""The `mcu` format: C in `float`, joined from the parts in this folder."""
