"""Parse SQL expressions and bind them to the columns of a source. No module here reads a file."""
