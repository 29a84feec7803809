"""Classifiers whose answer is the one class with the highest logit."""
