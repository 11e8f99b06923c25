"""`qvl serve`: an HTTP server of several dialects and a chat page, on top of one `Engine`."""
