"""Decoding of pictures, documents, video and sound, and the rules for resizing them for a vision tower."""
