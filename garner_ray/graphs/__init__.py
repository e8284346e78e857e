"""Sparse graphs over a city's roads, and the rows that are stored for each road."""
