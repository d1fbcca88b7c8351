"""The run folder: the only code that knows its paths and formats. See docs/run-folder.md."""
