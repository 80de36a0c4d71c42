"""The one training loop, with its data sources, metrics and checkpoints."""
