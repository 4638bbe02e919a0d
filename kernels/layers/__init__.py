"""Norms, activations, RoPE and the embedding."""
