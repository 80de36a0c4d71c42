_target_: parts.Slider
gain: 0.2
