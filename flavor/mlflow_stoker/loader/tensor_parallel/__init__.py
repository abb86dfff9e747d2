"""Tensor parallelism: a process for each device, which holds a part of every layer.

The parent keeps the engine and no weights. It sends each step to all the ranks, which compute it
together, so it can always end them and say why.
"""
