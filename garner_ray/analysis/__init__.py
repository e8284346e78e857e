"""Reads a finished city and answers questions about it: what changed, its street types, where to survey, and more."""
