"""Attention over the KV pool, for a step of packed tokens."""
