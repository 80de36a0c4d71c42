# @package _global_
# Section V.B: the residual-gradient learner.
defaults:
  - /experiment/loth2007/base
  - _self_
  - override /learner: residual_td
learner:
  residual_ratio: 0.9
