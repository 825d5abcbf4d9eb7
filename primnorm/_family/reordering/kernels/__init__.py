"""One kernel a file, or a few that share a loop. Each declares its operands and options."""
