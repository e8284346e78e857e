"""Opens a user's rasters, and samples them along the roads."""
