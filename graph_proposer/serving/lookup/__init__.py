"""Drafts from a request's own text and from earlier answers, where those repeat."""
