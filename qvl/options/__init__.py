"""Generation settings and their checks. Nothing here imports NumPy, so `qvl --help` starts at once."""
