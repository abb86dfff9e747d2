"""`stoker serve`: MLflow's protocol and OpenAI's routes, with limits, health and metrics."""
