# Sparse kernel TD(lambda). Needs a simulator.
_target_: torchkrl.KernelTD
gamma: 0.85
action_levels: 3
alpha: 0.77
residual_ratio: 0.3
lambda_ratio: 0.01
candidates: 1000
prune_every: null
trace_decay: 0.9
