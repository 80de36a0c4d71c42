# @package _global_
# GP model and planning from one batch or a log.
defaults:
  - /dataclass/gp_policy_iteration
  - override /env: park_on_hill
  - override /kernel: null
