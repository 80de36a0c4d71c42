"""From dynamics and an objective to actions, wherever the dynamics came from."""
