"""Lookup, once in plain torch and once in Triton."""
