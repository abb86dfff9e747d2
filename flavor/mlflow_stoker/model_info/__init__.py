"""What a model is, read from its checkpoint before any weight is."""
