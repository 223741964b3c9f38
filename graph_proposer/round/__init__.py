"""The round: its loops, buffers, attention and operators, and the dispatcher that replays it. It is pure torch."""
