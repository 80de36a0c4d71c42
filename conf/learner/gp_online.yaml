# @package _global_
# GP model and planning while acting, for when steps are expensive.
defaults:
  - override /env: gym
  - override /kernel: null

learner:
  _target_: torchkrl.GPOnline
  gamma: null
  support: auto
  support_points: 625
  value_step: stabilised
  iterations: 10
  planning_actions: 9
  acting_actions: 21
  reward: auto
  model_points: 500
  update_steps: 25
  action_noise: 0.3
