"""What runs in the command's own process: it plans, supervises and reports. It imports no torch."""
