# Sparse residual-gradient TD. Needs a simulator.
_target_: torchkrl.ResidualTD
gamma: 0.9
action_levels: 3
alpha: 0.77
residual_ratio: 0.5
lambda_ratio: 0.01
candidates: 1000
prune_every: null
