"""Geometry: H3 cells, and lines and points measured in metres on the ground."""
