"""Runners compute one step of a model."""
