"""Models of `mlflow.transformers` and `mlflow.sentence_transformers`, converted to this flavor."""
