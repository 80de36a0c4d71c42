# TD(lambda) on a fixed grid, the baseline. Needs a simulator.
defaults:
  - /dataclass/grid_td
