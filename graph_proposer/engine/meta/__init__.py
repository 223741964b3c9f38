"""Lets vLLM judge a draft: its module is built on the meta device, and its own loader is fed names and shapes."""
