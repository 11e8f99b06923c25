"""Speculation: cheap guesses at the next tokens, which one step of decoding checks all at once.

Every token is still chosen from the model's own logits, by the answer's own sampler. A guess that equals the chosen
token only means that the next logits are already there. So no drafter can change an answer, greedy or sampled.
"""
