"""Row reduction: fold the settled rows into a quadratic, and solve exactly for a working set of the others."""
