"""Ways to make a problem smaller or better scaled. Each is a step forward paired with a way back."""
