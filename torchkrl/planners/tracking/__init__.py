"""Following a setpoint: predictive control with a load estimate, its tuning, and its report."""
