"""Image classification: accuracy, calibration and robustness against the usual baselines."""
