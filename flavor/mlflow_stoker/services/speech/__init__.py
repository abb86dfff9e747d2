"""Transcribing, with a CTC model or with one that writes a window at a time."""
