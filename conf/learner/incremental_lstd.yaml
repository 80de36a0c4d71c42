# Sparse least-squares TD on the states of its own episodes. Needs a simulator.
defaults:
  - /dataclass/incremental_lstd
