"""Penalties and constraints as one program: lossform's own terms as they state themselves, the others through CVXPY."""
