"""Decides who drafts each step, and reports it. `proposer.py` is the place to start.

Nothing here imports vLLM. `stock.py` and `platform.py` say what is needed from it, and `engine/` provides that.
"""
