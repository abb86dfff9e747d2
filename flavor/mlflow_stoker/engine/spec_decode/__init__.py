"""Speculative decoding: proposing draft tokens, and judging whether they pay."""
