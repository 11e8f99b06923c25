"""Speculative decoding: cheap drafters propose the next tokens, and one decode step verifies them all at once.

Every token is still sampled from the target model's own logits, by the request's own sampler. A draft token is accepted
if it equals the sampled token, which only means that the next logits are already computed. So no drafter can change an
answer, greedy or sampled.
"""
