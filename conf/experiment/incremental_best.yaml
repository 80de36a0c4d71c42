# @package _global_
# About 50 features, learned from its own episodes and without symmetry, that outscore grid_td's 225.
defaults:
  - override /learner: incremental_lstd
kernel:
  widths: [0.12]
