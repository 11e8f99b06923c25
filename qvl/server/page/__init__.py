"""The chat page: its static files, and the routes that only it calls."""
