-- Cells that are nearly all one row have nothing to sum, and sorting is several times faster than grouping.
SELECT {columns:sql}
FROM source_rows
ORDER BY {order:sql}
