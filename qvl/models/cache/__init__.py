"""One sequence's KV cache blocks and recurrent state."""
