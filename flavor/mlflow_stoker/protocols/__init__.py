"""The HTTP protocols: each turns a body into work for a model, and the results into its reply."""
