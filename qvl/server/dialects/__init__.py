"""The HTTP APIs, one to a folder. Each turns a body into the engine's arguments, and events into its wire format."""
