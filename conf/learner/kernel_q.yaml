# @package _global_
# Model-free sparse Q, for when steps are cheap.
defaults:
  - override /env: gym
  - override /kernel: multi_gauss

learner:
  _target_: torchkrl.KernelQ
  gamma: 0.99
  trace_decay: 0.8
  alpha: 0.77
  residual_ratio: 0.5
  lambda_ratio: 0.01
  epsilon: 0.05
  action_levels: 3
  update_steps: 100
  replay_rows: 1000
