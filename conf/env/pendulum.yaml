# Swing up a pendulum with three torques.
_target_: torchkrl.Pendulum
distractors: 0
