"""Deployments elsewhere: Databricks, containers and Kubernetes."""
