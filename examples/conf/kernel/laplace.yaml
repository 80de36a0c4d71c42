_target_: parts.Laplace
width: 0.3
