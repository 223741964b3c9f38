"""Lookup, once in plain torch and once in Triton. `arguments.py` states the rule."""
