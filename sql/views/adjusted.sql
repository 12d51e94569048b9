-- The terms with their Benjamini-Hochberg q-values, and their empirical Bayes estimates: each is shrunk towards the
-- pooled mean by the factor v / (v + tau2).
WITH moderated AS MATERIALIZED (
    {moderated:sql}
), q_values AS (
    SELECT {partition:identifier}, unnest(false_discovery_rates(list(p)), recursive := true)
    FROM moderated
    WHERE p IS NOT NULL
    GROUP BY {partition:identifier}
), pooled_means AS (
    SELECT {partition:identifier}, {pooled_base_level:sql} groups, estimate AS mean, se AS mean_se, coalesce(tau * tau, 'inf') AS tau2 FROM ({pooled:sql})
), shrinkage_factors AS (
    SELECT
        *,
        (estimate - mean) / sqrt(v + tau2) AS z_score,
        -- An outlier by a Bonferroni test at the 5% level is not shrunk.
        CASE WHEN abs(z_score) > 2 THEN groups * t_p(z_score, total_df) < 0.05 ELSE false END AS is_outlier,
        CASE WHEN v = 0 OR is_outlier THEN 0 ELSE v / (v + tau2) END AS shrinkage
    FROM moderated LEFT JOIN pooled_means USING ({pooling_partition:identifier})
)
SELECT
    {keys:sql}, estimate, se, t, p, ci_low, ci_high, df, {ratios:sql} {base_level:sql} {carries_dropped:sql} run_id,
    q,
    CASE WHEN shrinkage = 0 THEN estimate ELSE estimate + (mean - estimate) * shrinkage END AS shrunk,
    CASE WHEN v = 0 THEN 0 ELSE sqrt((1 - shrinkage) * v + shrinkage * shrinkage * mean_se * mean_se) END AS shrunk_se
FROM shrinkage_factors
LEFT JOIN q_values USING ({partition:identifier}, p)
