-- The random-effects mean of each term across groups, and the between-group variance tau2 (DerSimonian and Laird 1986).
WITH estimates AS MATERIALIZED (
    SELECT {partition:identifier}, {window_start:sql} estimate, v FROM ({moderated:sql}) WHERE v > 0 AND isfinite(v)
), fixed_effect AS (
    SELECT {partition:identifier}, count(*) AS k, sum(estimate / v) / sum(1 / v) AS mean, sum(1 / v) AS weight
    FROM estimates
    GROUP BY ALL
), heterogeneity AS (
    SELECT
        {partition:identifier}, k,
        sum((estimate - mean) * (estimate - mean) / v) AS cochran_q,
        CASE WHEN k > 1 THEN greatest(0, (cochran_q - (k - 1)) / sum((1 - 1 / v / weight) / v)) ELSE 0 END AS tau2
    FROM estimates JOIN fixed_effect USING ({partition:identifier})
    GROUP BY {partition:identifier}, k
), random_effects AS (
    SELECT
        {partition:identifier}, {min_window_start:sql} k, cochran_q, tau2,
        sum(estimate / (v + tau2)) / sum(1 / (v + tau2)) AS mean,
        1 / sqrt(sum(1 / (v + tau2))) AS se
    FROM estimates JOIN heterogeneity USING ({partition:identifier})
    GROUP BY {partition:identifier}, k, cochran_q, tau2
)
SELECT
    {keys:identifier}, {base_level:sql}
    k AS groups,
    mean AS estimate,
    se,
    mean - {z} * se AS ci_low,
    mean + {z} * se AS ci_high,
    CASE WHEN k > 1 THEN sqrt(tau2) END AS tau,
    CASE WHEN k > 1 THEN greatest(0, 1 - (k - 1) / cochran_q) END AS i2,
    CASE WHEN k > 1 THEN chi2_p(cochran_q, k - 1) END AS heterogeneity_p
FROM random_effects
ORDER BY {partition:identifier}
