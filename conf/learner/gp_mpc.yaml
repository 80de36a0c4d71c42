# @package _global_
# GP model and a trajectory planned at each step, for up to a dozen coordinates.
defaults:
  - /dataclass/gp_mpc
  - override /env: gym
  - override /kernel: null
