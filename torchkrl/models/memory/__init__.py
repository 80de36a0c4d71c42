"""Models with memory: past readings and inputs stand in for a state that is hidden."""
