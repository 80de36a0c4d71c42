# @package _global_
# The paper's value step on Ernst's equation of motion.
defaults:
  - /experiment/rasmussen2003/paper
  - _self_
env:
  equation: ernst
