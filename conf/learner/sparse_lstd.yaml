# Sparse least-squares TD in policy iteration. Needs a simulator.
_target_: torchkrl.SparseLSTD
gamma: 0.85
action_levels: 3
batch: 1000
iterations: 3
candidates: 300
max_features: 60
lambda_ratio: 0.01
