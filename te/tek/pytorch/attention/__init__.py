"""Attention, rotary embeddings and the key-value cache."""
