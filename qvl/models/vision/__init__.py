"""What the vision towers and projectors of all families share."""
