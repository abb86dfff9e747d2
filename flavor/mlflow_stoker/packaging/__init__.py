"""Saving, logging and loading, and the format of a logged model."""
