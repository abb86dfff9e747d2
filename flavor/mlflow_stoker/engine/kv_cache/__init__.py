"""Which row holds each block of the KV cache. The tensors are in `backends/kv_cache.py`."""
