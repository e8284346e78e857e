"""Turns a photo's bytes into its vector: decoding, cropping, and pretrained image encoders."""
