"""Deployments on this host: their state, supervisor and workers."""
