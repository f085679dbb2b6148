"""One kernel template a file."""
