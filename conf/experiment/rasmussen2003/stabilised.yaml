# @package _global_
# The same with the stabilised value step.
defaults:
  - override /learner: gp_policy_iteration
replicas: 20
train:
  transitions: 50
