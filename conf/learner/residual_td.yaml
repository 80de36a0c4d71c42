# Sparse residual-gradient TD. Needs a simulator.
defaults:
  - /dataclass/residual_td
