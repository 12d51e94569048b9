-- Each bucket of a back-test with its standardized mean error, ranked among the scores of all series in earlier buckets.
-- `series` stands for the group keys and the response.
WITH numbered AS MATERIALIZED (
    SELECT *, dense_rank() OVER (ORDER BY window_end) AS end_index
    FROM (SELECT {series_columns:sql}, window_end, sigma, df_resid, COLUMNS('^holdout_') FROM {fits:sql})
), buckets AS (
    SELECT {series_columns:sql}, bucket_start, sum({weight:identifier}) AS weight,
        sum({weight:identifier} * y_origin + sum_y) FILTER (n > 0) / nullif(sum({weight:identifier}), 0) AS observed
    FROM {stats:sql}
    WHERE bucket_start IS NOT NULL
    GROUP BY ALL
), windows AS (
    SELECT
        w.*, bucket_start, observed, weight,
        lag(sigma) OVER series AS previous_sigma,
        lag(df_resid) OVER series AS df,
        row_number() OVER series > 1 AS has_previous,
        lead(end_index) OVER series AS next_end_index
    FROM numbered AS w ASOF JOIN buckets AS b ON {series_match:sql} AND w.window_end > b.bucket_start
    WINDOW series AS (PARTITION BY {window_series:sql} ORDER BY end_index)
), scored AS MATERIALIZED (
    SELECT
        {series:identifier}, window_end, bucket_start, end_index, next_end_index, has_previous, observed,
        CASE WHEN holdout_unscored = 0 THEN observed - holdout_bias END AS expected,
        CASE
            WHEN df IS NULL OR df < 1 OR holdout_bias IS NULL THEN NULL
            WHEN abs(holdout_bias) <= 1e-12 * abs(observed) THEN 0  -- rounding error of an exact fit
            ELSE abs(holdout_bias) / ({bias_se:sql})
        END AS t,
        -- Short windows have heavier tails. Map t to the same tail area at 30 df, by Wallace's (1959) approximation.
        CASE WHEN df < 30 THEN sqrt(30 * (pow(1 + t * t / df, (df - 0.5) / 29.5) - 1)) ELSE t END AS score
    FROM windows
), p_values AS MATERIALIZED (
    SELECT response, unnest(empirical_p_values(list(struct_pack(end_index, score))), recursive := true)
    FROM scored
    WHERE score IS NOT NULL
    GROUP BY response
), q_values AS (
    SELECT response, end_index, unnest(false_discovery_rates(list(p)), recursive := true)
    FROM p_values
    WHERE p IS NOT NULL
    GROUP BY response, end_index
), ends AS MATERIALIZED (
    SELECT end_index, any_value(window_end) AS window_end, max(bucket_start) AS bucket_start FROM scored GROUP BY end_index
), gaps AS (
    SELECT {series:identifier}, end_index, next_end_index, (SELECT max(end_index) FROM ends) AS last_end_index FROM scored
), missing AS (
    -- The first buckets of each gap, and the latest bucket. All of them would be quadratic for sparse series.
    SELECT {series:identifier}, unnest(range(
        end_index + 1, least(end_index + 1 + {max_gap_buckets}, coalesce(next_end_index, last_end_index))
    )) AS end_index
    FROM gaps
    UNION ALL
    SELECT {series:identifier}, last_end_index FROM gaps WHERE next_end_index IS NULL AND end_index < last_end_index
)
SELECT {keys:sql}, bucket_start, observed, expected, score, p, q
FROM (
    FROM scored
    LEFT JOIN (SELECT DISTINCT * FROM p_values) USING (response, end_index, score)
    LEFT JOIN q_values USING (response, end_index, p)
    WHERE has_previous
    UNION ALL BY NAME
    FROM missing JOIN ends USING (end_index)
)
