"""`garner report`: one HTML file with a map, which works offline."""
