"""A folder for each HTTP API. It turns a body into the engine's arguments, and events into its wire format."""
