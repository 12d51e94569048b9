-- Stored sufficient statistics, sorted so that rows with equal keys are adjacent. DuckDB spills if they exceed memory.
SELECT *
FROM (
    {selects:sql}
)
ORDER BY {keys:identifier}
