"""Reads a user's labels and assigns them to roads."""
