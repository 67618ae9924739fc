"""Storing any view as a new array, in a way that can be killed and resumed."""
