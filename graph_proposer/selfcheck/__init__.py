"""Checks on the machine that serves: the eager round against vLLM's own module, and each graph against eager."""
