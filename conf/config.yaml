# docs/configuration.md describes every key.
# /dataclass/NAME holds the defaults of a dataclass, here those of the run's settings.
defaults:
  - /dataclass/run
  - _self_
  - env: pendulum
  - kernel: gauss
  - learner: kernel_td
  - objective: reward
  - experiment: null
  - override hydra/job_logging: none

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
