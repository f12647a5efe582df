"""Many related problems, solved and checked together. One that fails here is left to the routes for single fits."""
