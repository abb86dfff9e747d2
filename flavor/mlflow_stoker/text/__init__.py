"""Text to tokens and back: prompts, truncation, incremental decoding and stop strings."""
