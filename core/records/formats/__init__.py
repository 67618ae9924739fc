"""Granular, bagz and TFRecord, each as a `Dataset`."""
