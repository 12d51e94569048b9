-- Scan Parquet files of one schema. Hive partitioning is off, since DuckDB would read the partition value 01 as 1.
SELECT {columns:sql}
FROM read_parquet($paths, hive_partitioning = false) AS f
{join:sql}
{where:sql}
