-- The prior of the groups' squared scales: a scaled inverse chi-squared distribution with parameters `df` and `variance`,
-- fitted to the mean and variance of their logarithms (Smyth 2004). Without it, a group with few rows or clusters whose
-- standard error is too low by chance would get far too much weight.
WITH by_df AS (
    SELECT {partition:identifier}, scale_df / 2 AS half_df, count(*) AS n, avg(2 * ln(scale)) AS mean, var_pop(2 * ln(scale)) AS log_variance
    FROM ({terms:sql})
    WHERE scale > 0
    GROUP BY ALL
), unbiased AS (
    SELECT *, mean - digamma(half_df) + ln(half_df) AS e FROM by_df
), moments AS (
    SELECT
        {partition:identifier},
        sum(n * e) / sum(n) AS center,
        (sum(n * (log_variance + e * e)) - sum(n) * center * center) / nullif(sum(n) - 1, 0) - sum(n * trigamma(half_df)) / sum(n) AS excess_variance
    FROM unbiased
    GROUP BY ALL
)
SELECT
    {partition:identifier},
    -- Capped at 20, which stabilizes a small group and barely changes a large one.
    CASE WHEN excess_variance IS NULL THEN 0 WHEN excess_variance > trigamma(10) THEN 2 * inverse_trigamma(excess_variance) ELSE 20 END AS df,
    exp(center + digamma(greatest(df, 1e-3) / 2) - ln(greatest(df, 1e-3) / 2)) AS variance
FROM moments
