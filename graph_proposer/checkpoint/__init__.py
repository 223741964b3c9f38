"""What vLLM cannot tell us about a draft checkpoint. Each family has its own rules in its `files.py`."""
