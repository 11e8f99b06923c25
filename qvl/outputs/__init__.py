"""From logits to tokens, events and a `Result`: sampling, constraints, reasoning and tool calls."""
