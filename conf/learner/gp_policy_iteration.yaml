# @package _global_
# GP model and planning from one batch or a log.
defaults:
  - override /env: park_on_hill
  - override /kernel: null

learner:
  _target_: torchkrl.GPPolicyIteration
  gamma: null
  support: auto
  support_points: null
  value_step: stabilised
  iterations: 10
  planning_actions: 41
  acting_actions: 41
  reward: auto
  model_points: 500
  pessimism: 0.1
