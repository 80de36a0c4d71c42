"""What a tracker watches while it runs: its sensors, its actuators and its plant."""
