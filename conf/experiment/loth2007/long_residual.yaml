# @package _global_
# Figure 5: the residual-gradient learner over 10,000 episodes.
defaults:
  - /experiment/loth2007/residual
  - _self_
replicas: 10
train:
  episodes: 10000
eval:
  every: 250
  episodes: 0
