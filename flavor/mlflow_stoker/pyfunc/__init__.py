"""The model as users and MLflow see it: frames, signatures and the PythonModel."""
