"""Measuring where a network has had data: for ``retrofit``, and at the end of ``fit``."""
