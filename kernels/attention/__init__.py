"""Attention for training and for decoding."""
