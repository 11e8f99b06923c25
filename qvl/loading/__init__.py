"""From names and paths to a checked `Engine`."""
