"""Byte costs and placement: pure functions of a footprint, hardware and settings."""
