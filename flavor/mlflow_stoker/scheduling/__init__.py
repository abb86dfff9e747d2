"""Who runs in the next step. Plain integers only: no torch, threads or clock."""
