# Any Gymnasium environment, named by env.id.
defaults:
  - /dataclass/gym
