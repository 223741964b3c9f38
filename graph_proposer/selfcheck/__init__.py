"""Checks on the machine that serves: each graph against eager, at start-up and while serving."""
