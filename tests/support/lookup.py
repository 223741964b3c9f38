"""Lookup's rule in plain Python, with no code in common with the package."""


def _match(text, sought, k, depth, answers, placeholders):
    """Returns the length of the best match for the end of `sought`, and the tokens that followed it."""
    for length in range(min(depth, len(sought)), 0, -1):
        for end in range(len(text) - 1, length - 1, -1):
            if text[end - length : end] == sought[-length:] and not any(end <= at < end + k for at in placeholders):
                return length, (sought[end:] * k)[:k]
        for context, answer in reversed(answers):
            whole = context + answer
            for end in range(len(whole) - 1, max(length, len(context)) - 1, -1):
                if whole[end - length : end] == sought[-length:]:
                    return length, whole[end : end + k]
    return 0, []


def looked_up(text, k, shortest=2, placeholders=(), answers=()):
    """The k drafts that replace the head's, or None. `answers` are (end of the prompt, answer), oldest first."""
    length, following = _match(text, text, k, max(8, shortest), answers, placeholders)
    return (following + [text[-1]] * k)[:k] if length >= shortest else None


def drafted(text, head, k, shortest=2, placeholders=(), answers=()):
    """The k drafts after `text`, given those of the head."""
    _, appended = _match(text, text + head, k, max(8, shortest), answers, placeholders)
    return looked_up(text, k, shortest, placeholders, answers) or (head + appended + [text[-1]] * k)[:k]


def num_verified(text, head, k, shortest):
    """How many of the drafts after `text` vLLM's CPU backend verifies."""
    depth, kept = max(8, shortest), [] if looked_up(text, k, shortest) else head
    length, _ = _match(text, text + kept, k, depth, (), ())
    if length < shortest:
        return len(head)
    return k if length == depth else min(k, max(len(head), len(kept) + length))


class PlainHistory:
    """A ring of `capacity` places. An answer takes the last 8 tokens of its prompt, its own, and k more."""

    def __init__(self, capacity, k):
        self._capacity, self._k = capacity, k
        self._kept = []  # (place, scope, context, answer), oldest first
        self._cursor = 0
        self.laps = 0

    def add(self, scope, prompt, answer):
        context, answer = prompt[-8:], answer[: self._capacity // 8]
        size = len(context) + len(answer) + self._k
        if self._cursor + size > self._capacity:
            self._kept = [each for each in self._kept if each[0] < self._cursor]
            self._cursor = 0
            self.laps += 1
        start, self._cursor = self._cursor, self._cursor + size
        for index, (place, owner, before, tokens) in enumerate(self._kept):
            if (lost := self._cursor - place) > 0 and place >= start:
                self._kept[index] = self._cursor, owner, before[lost:], tokens[max(0, lost - len(before)) :]
        self._kept.append((start, scope, context, answer))

    def of(self, scope):
        return [(context, answer) for _, owner, context, answer in self._kept if owner == scope and answer]
