"""The engine loop and its schedulers: which rows run in each step."""
