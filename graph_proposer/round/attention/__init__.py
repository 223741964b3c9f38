"""Attention states, the tail mask, and the readers of the paged context."""
