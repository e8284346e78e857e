"""Geometry: H3 cells, measuring and clipping shapes, sums near places, and matching photos and lines to roads."""
