"""Infrastructure that every stage uses: DuckDB, SQL rendering, threads, spilling, scratch directories and S3."""
