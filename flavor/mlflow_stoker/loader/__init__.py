"""From a checkpoint and its plan to running engines: read, pack, verify and warm up."""
