"""Losses, penalties and constraints: their CVXPY declarations and their structure."""
