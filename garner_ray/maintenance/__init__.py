"""Looks after a city in the store: reports the state of its stages, and removes the files it no longer needs."""
