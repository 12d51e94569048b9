"""Options and job files, their validation, and the model that they resolve to. No module here reads data."""
