"""Methods that solve a `Program`, behind one interface. None of them knows of rows, losses or users."""
