# @package _global_
# Figure 4: the 15 x 15 grid, tuned.
defaults:
  - override /learner: grid_td
replicas: 100
train:
  episodes: 300
