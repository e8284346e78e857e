"""The demo: the real roads of central Helsinki with drawn pictures, taken through every stage to a map."""
