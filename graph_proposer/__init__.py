"""A graph-compiled draft proposer for speculative decoding in vLLM.

Every vLLM process imports this package for its entry points, whether or not it uses them, so nothing is imported
here. The stable interface is the one in the manual; the Python modules are internal.
"""
