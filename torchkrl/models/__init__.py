"""Models of a plant, learned from transitions. They know nothing of goals."""
