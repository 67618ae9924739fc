"""Content as files of well-known formats."""
