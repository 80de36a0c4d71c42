# Park a weak car on a steep hill.
_target_: torchkrl.ParkOnHill
equation: moore
noise: 0.0
