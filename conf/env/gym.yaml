# Any Gymnasium environment, named by env.id.
_target_: torchkrl.Gym
id: Pendulum-v1
kwargs: null
angles: []
replay: true
eval_copies: 50
curve_episodes: 10
