"""Models: architecture only. They record kernel operations into programs, and hold nothing of any conversation."""
