# Gaussians on every one or two coordinates.
defaults: [gauss, _self_]
projections: 2
