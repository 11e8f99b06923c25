"""`qvl serve`: an OpenAI-compatible HTTP server and a chat page, on top of one `Engine`."""
