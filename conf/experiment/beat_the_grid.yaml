# @package _global_
# About 25 symmetric features that outscore the 225 of grid_td.
defaults:
  - override /learner: sparse_lstd
  - override /kernel: symmetric
kernel:
  widths: [0.12]
