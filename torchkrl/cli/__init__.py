"""The command line. Nothing else knows of Hydra."""
