"""From a model and its data to a `Fit`: choose a route, certify what it proposes, and report or explain."""
