# Sparse least-squares TD in policy iteration. Needs a simulator.
defaults:
  - /dataclass/sparse_lstd
