"""Run a model, directly or through Pyro, for its loss, its log joint or its distribution."""
