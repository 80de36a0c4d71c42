"""Gaussian process regression. It knows nothing of states and actions."""
