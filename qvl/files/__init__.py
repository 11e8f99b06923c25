"""Files: GGUF, the hub, and text that users saved."""
