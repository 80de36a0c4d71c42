# Sparse kernel TD(lambda). Needs a simulator.
defaults:
  - /dataclass/kernel_td
