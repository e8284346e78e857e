"""Readers for the tables, GIS layers and OpenStreetMap files that users supply."""
