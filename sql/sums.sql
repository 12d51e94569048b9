-- The sufficient statistics of every group. For one x and one y, the aggregates are
--     count(*) AS n, sum(x) AS sum_x, sum(y) AS sum_y, sum(x * x) AS sum_xx, sum(x * y) AS sum_xy, sum(y * y) AS sum_yy
-- More x or y, or weights, add sums of the same kind (see ResponseSums in aggregation/passes.py).
-- x and y are deviations from an origin near the data, so that Σx² − n·x̄² keeps its digits. In an unusable row
-- they are NULL. Large groups are summed by `fsum`, which compensates for rounding.
SELECT
    {aggregates:sql}
FROM (
    SELECT
        {values:sql}
    FROM {source:sql}
)
GROUP BY ALL
ORDER BY {order:sql}
