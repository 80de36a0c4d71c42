# @package _global_
# Model-free sparse Q, for when steps are cheap.
defaults:
  - /dataclass/kernel_q
  - override /env: gym
  - override /kernel: multi_gauss
