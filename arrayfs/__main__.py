"""`python -m arrayfs` is the `arrayfs` command."""

from arrayfs.daemon.cli import main

main()
