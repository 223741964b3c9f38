"""vLLM's draft module, as the round and the self-check see it."""
