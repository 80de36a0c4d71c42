# @package _global_
# A model of a log, and no policy. `torchkrl identify` is short for it.
defaults:
  - /dataclass/identify
  - override /env: log
  - override /kernel: null
