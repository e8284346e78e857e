"""Finds the roads that are most like another road, a route, a photo or a text."""
