"""Predicts a value for every road from labels on a few, with its uncertainty, its score and its reasons."""
