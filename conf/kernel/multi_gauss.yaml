# Gaussians of three widths.
defaults: [gauss, _self_]
widths: [0.08, 0.11, 0.15]
