"""What every other package needs: tensors, batches, targets, predictions and scores."""
