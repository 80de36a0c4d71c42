# @package _global_
# Figure 1: features in use get a larger discount.
defaults:
  - /experiment/loth2007/base
  - _self_
learner:
  alpha: 0.625
