"""The HTTP APIs that the server speaks. Each turns a request body into engine requests, and events into its wire format."""
