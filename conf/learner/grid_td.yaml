# TD(lambda) on a fixed grid, the baseline. Needs a simulator.
_target_: torchkrl.GridTD
gamma: 0.85
action_levels: 3
points_per_axis: 15
narrowing: 0.75
step_size: 0.2
trace_decay: 0.9
