"""`stoker serve`: MLflow's scoring app, with OpenAI's routes, limits, health and metrics."""
