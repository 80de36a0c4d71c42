# CSV logs: give env.path, env.state, env.action and a reward.
defaults:
  - /dataclass/log
