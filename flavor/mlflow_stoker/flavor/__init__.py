"""The MLflow flavor: saving, logging, registering and loading, and the pyfunc model."""
