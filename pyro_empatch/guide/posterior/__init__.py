"""Fit a posterior guide: a Gaussian, its modes, its pooling, and then the mixture."""
