"""The boundary to vLLM and vllm-ascend. Besides the host platform, only this package imports them.

vLLM comes in through `plugin.py`, `config/` and `speculator.py`. The rest turns vLLM's objects into the typed ones that
`serving/`, `families/` and `selfcheck/` ask for. `patches.py` lists all that is changed or read privately on the way.
"""
