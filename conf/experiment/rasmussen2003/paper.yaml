# @package _global_
# The hill from 50 transitions, with the paper's value step.
defaults:
  - override /learner: gp_policy_iteration
replicas: 20
train:
  transitions: 50
learner:
  value_step: paper
