# @package _global_
# GP model and planning while acting, for when steps are expensive.
defaults:
  - /dataclass/gp_online
  - override /env: gym
  - override /kernel: null
