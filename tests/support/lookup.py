"""Lookup's rule in plain Python, with no code in common with the package."""


def looked_up(text, k, shortest=2, placeholders=()):
    """The k drafts after `text`, or None if the head's stay. `placeholders` are positions."""
    for length in range(max(8, shortest), shortest - 1, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == text[-length:] and not any(end <= at < end + k for at in placeholders):
                return (text[end:] * k)[:k]
    return None
