"""How a step of vLLM's reaches our round, on a rank that drafts alone and on ranks that draft together."""
