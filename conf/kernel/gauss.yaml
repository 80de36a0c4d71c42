# Gaussians of one width.
_target_: torchkrl.Gaussians
widths: [0.1]
symmetric: false
projections: null
