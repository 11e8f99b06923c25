"""Text: tokenizers, chat templates, and turning tokens back into a stream of text."""
