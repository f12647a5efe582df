"""Models that the engine cannot take whole, as sequences of its fits: non-convex losses, and several outputs."""
