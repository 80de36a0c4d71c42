# @package _global_
# Kernel TD at the paper's settings: one Gaussian of width 0.15, and 100 runs of 300 episodes.
replicas: 100
train:
  episodes: 300
kernel:
  widths: [0.15]
learner:
  gamma: 0.9
  alpha: 0.77
  residual_ratio: 0.8
