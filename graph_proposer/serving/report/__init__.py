"""Tells the operator what happens, in the log and in the metrics. Nothing here decides anything."""
