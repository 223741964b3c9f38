"""Drafts from a request's own text, where it repeats."""
