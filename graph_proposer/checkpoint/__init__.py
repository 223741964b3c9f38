"""Whether a draft checkpoint fits its target, by vLLM's loading rules but without importing vLLM."""
