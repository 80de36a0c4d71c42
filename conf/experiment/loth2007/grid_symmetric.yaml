# @package _global_
# Figure 4: the grid with symmetric kernels.
defaults:
  - override /learner: grid_td
kernel:
  symmetric: true
replicas: 100
train:
  episodes: 300
