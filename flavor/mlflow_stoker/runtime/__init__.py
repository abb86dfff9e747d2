"""All that touches torch: loading, the KV pool, attention, linears, sampling and runners."""
