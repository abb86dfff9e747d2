"""Deployments on this host, behind MLflow's plugin interface, and on Databricks."""
