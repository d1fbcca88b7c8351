"""The kinds of work. Each module has a `main(link)`, and a line in the table of `harness.worker.main`."""
