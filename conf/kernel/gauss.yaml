# Gaussians of one width.
defaults:
  - /dataclass/gaussians
