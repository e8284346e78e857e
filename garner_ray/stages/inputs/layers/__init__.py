"""Reads the shapes and values of a user's own layers."""
