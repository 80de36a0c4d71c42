"""What a controller is to achieve. It knows nothing of how that is optimised."""
