"""Mamba-2's scan, whose decay is one value for each head and step."""
