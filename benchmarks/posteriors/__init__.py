"""Posteriors with a known answer."""
