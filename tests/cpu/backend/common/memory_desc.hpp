// vLLM includes this private header of oneDNN's too. memory.hpp has what it needs.
