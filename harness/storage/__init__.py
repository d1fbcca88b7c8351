"""Every stored format, with its migrations. See docs/run-folder.md."""
