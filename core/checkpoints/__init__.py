"""Model checkpoints, as folders of tensors."""
