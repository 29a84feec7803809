"""Taggers, whose answer is the set of tags with a score above their threshold."""
