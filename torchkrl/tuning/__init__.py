"""Choosing a tracker's settings in its model, and predicting how it will do."""
