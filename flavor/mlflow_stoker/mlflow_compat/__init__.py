"""What we take from MLflow beyond its documentation, and our errors in its terms."""
