"""Policy iteration on a value GP: Rasmussen and Kuss (2003)."""
