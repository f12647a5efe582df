"""The search for a fit that outliers cannot move: many subsets of the rows, improved by reweighting."""
