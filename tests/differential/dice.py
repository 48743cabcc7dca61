"""Choices that depend on the seed and the question alone."""

import hashlib


class Dice:
    """Each option draws its own lot, so a new option changes only the programs that pick it."""

    def __init__(self, *key):
        self.key = key

    def about(self, *topic):
        return Dice(*self.key, *topic)

    def _uniform(self, *question):
        digest = hashlib.blake2b(repr((self.key, question)).encode(), digest_size=6).digest()
        return int.from_bytes(digest) / 2**48

    def chance(self, question, probability):
        return self._uniform(question) < probability

    def pick(self, question, options):
        """One of a list, or of a dict from options to their odds."""
        odds = options if isinstance(options, dict) else dict.fromkeys(options, 1)
        possible = [option for option in odds if odds[option]]
        return max(possible, key=lambda o: self._uniform(question, o) ** (1 / odds[o]))
