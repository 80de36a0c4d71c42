# Park a weak car on a steep hill.
defaults:
  - /dataclass/park_on_hill
