"""Input checks, row blocks and scaling."""
