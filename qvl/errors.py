class QvlError(Exception):
    """A failure that the caller can put right. The message names the cause and the fix."""
