"""What `import arrayfs` gives, and the work behind `arrayfs copy` and `arrayfs dataset`."""
