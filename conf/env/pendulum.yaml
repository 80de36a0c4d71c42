# Swing up a pendulum with three torques.
defaults:
  - /dataclass/pendulum
