"""The reader, the writer and the loader that `import arrayfs` gives."""
