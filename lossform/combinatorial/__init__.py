"""Methods that choose rows, and leave the fitting to `Model`."""
