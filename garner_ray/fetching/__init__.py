"""Downloads: a place's boundary, its OSM extract, and openly licensed photos. None of it uses Ray."""
