# @package _global_
# Figure 1: features in use get no discount.
defaults:
  - /experiment/loth2007/base
  - _self_
learner:
  alpha: 1.0
