-- For robust covariances: each cell's sums of products of the rows' scores, w·e·[1, z0, z1, …], and of their squared
-- partial leverages.
SELECT id, {aggregates}
FROM (
    SELECT id, leverage, {row_values}
    FROM (
        SELECT *, CASE WHEN usable THEN {weight:sql} * {residual} / {divisor:sql} END AS score
        FROM (SELECT *, CASE WHEN usable THEN {leverage:sql} END AS leverage{forms:sql} FROM ({rows:sql}))
    )
)
GROUP BY id
ORDER BY id
