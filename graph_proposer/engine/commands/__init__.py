"""What the commands need from vLLM: its flags, its prompt renderer, and engines to measure.

`environment.py`, `serve_line.py` and `cost.py` can be imported where vLLM is not installed.
"""
