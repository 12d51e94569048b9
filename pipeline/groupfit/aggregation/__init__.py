"""Sum, check, refine and merge each group's sufficient statistics, independently of files and formats."""
