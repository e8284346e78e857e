"""Readers for OpenStreetMap files."""
