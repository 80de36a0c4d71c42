# @package _global_
# Figure 5: kernel TD(0.5) over 10,000 episodes.
defaults:
  - /experiment/loth2007/base
  - _self_
replicas: 10
train:
  episodes: 10000
eval:
  every: 250
  episodes: 0
learner:
  trace_decay: 0.5
