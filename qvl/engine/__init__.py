"""The engine: from messages and pictures to a prompt, and from a prompt to an answer."""
