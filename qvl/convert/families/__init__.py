"""Each family's tensor names and rewrites, from transformers' checkpoints to GGUF."""
