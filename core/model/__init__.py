"""What stored data means in any format: arrays, groups, checkpoints and records."""
