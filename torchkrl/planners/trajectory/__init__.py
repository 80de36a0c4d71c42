"""Model predictive control: a trajectory from the present state, optimised by iterative LQR."""
