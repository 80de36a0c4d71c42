"""GP models of one replica's world, and planning in them. Only `fitting` imports GPyTorch."""
