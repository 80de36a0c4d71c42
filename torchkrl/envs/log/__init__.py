"""Transitions from CSV logs."""

from torchkrl.envs.log.env import Log

__all__ = ["Log"]
