"""What the commands need from vLLM: its flags, its prompt renderer, and engines to measure.

Importing `frontend.py` or either engine imports vLLM. The other files can be imported where it is not installed.
"""
