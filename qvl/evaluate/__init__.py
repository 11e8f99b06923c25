"""Measures a model: perplexity, KL divergence, activation ranges, speed and memory needs."""
