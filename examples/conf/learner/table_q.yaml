# @package _global_
# This learner takes no kernel set.
defaults:
  - override /kernel: null

learner:
  _target_: parts.TableQ
  cells: 9
  gamma: 0.5
