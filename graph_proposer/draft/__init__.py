"""The maths of a round, in plain torch."""
