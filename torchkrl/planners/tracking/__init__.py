"""Following setpoints: offset-free predictive control with move blocking."""
