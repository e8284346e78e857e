"""Renders a city, or a result for it, as one HTML file with a map, which works offline."""
