"""Running the fits of a job file: their order, their logs, and the record of their attempts."""
