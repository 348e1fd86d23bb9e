"""Turning what users pass as data into checked tensors and batches."""
