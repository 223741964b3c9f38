"""Static graphs of any tensor function. Internal to graph-proposer; it knows nothing of drafting or vLLM."""
