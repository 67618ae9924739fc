"""What a mount with `--allow-writes` adds. docs/writing.md says what it promises."""
