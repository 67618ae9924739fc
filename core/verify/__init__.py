"""Reading content through, to find all that is damaged in it."""
