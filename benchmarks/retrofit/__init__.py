"""``retrofit`` beside laplace-torch, ensembles and the usual scores of unfamiliar inputs."""
