"""The estimators against other methods for tables."""
