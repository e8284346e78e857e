"""A model's inputs as named columns, and the profile that tells whether two cities have like ones."""
