-- Appends the hypothesis tests to report/terms.sql, so that a report can list and sort fits by a term or by a test.
-- Their q is adjusted among the same fits as a term's.
UNION ALL BY NAME (
    WITH fit_tests AS MATERIALIZED (
        SELECT f.position, f.response, {window_end} AS window_end, t.test AS term, true AS is_test,
            t.estimate, t.se, t.ci_low, t.ci_high, t.f, t.df, t.p
        FROM {tests}
        JOIN all_fits AS f ON {key_match:sql}
    ), q_values AS (
        SELECT response, window_end, term, unnest(false_discovery_rates(list(p)), recursive := true)
        FROM fit_tests
        WHERE p IS NOT NULL
        GROUP BY response, window_end, term
    )
    SELECT * EXCLUDE window_end FROM fit_tests LEFT JOIN q_values USING (response, window_end, term, p)
)
