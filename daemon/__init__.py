"""The process: command line, settings, mounting and the control socket."""
