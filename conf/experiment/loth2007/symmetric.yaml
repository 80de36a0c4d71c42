# @package _global_
# Figures 3 and 4: symmetric kernels.
defaults:
  - /experiment/loth2007/base
  - _self_
kernel:
  symmetric: true
