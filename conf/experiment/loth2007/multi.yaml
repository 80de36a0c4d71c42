# @package _global_
# Figure 2: three widths.
defaults:
  - /experiment/loth2007/base
  - _self_
kernel:
  widths: [0.15, 0.17, 0.2]
