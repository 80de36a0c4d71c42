# docs/configuration.md describes every key.
defaults:
  - _self_
  - env: pendulum
  - kernel: gauss
  - learner: kernel_td
  - experiment: null
  - override hydra/job_logging: none

seed: 0
replicas: 1
device: auto

# With neither budget given, the learner's own applies.
train:
  episodes: null
  transitions: null
  max_episode_steps: null
  target_return: null
  start_log: null

# Greedy episodes that judge train.target_return and checkpoint.keep_best, out of the budget.
trial:
  every: 10
  episodes: 2

eval:
  episodes: 100
  every: 25

checkpoint:
  seconds: 2.0
  keep_best: false

report:
  progress: true
  figures: true
  tensorboard: false
  log: false

hydra:
  # torchkrl writes .hydra/ itself, once it knows that the folder holds no other run.
  output_subdir: null
  # Libraries' notes stay out of the output, and the launcher's stay in.
  hydra_logging:
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
  job:
    chdir: false
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}_sweep
    subdir: ${hydra.job.num}
