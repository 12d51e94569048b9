-- The positions of the fits to show when there are too many. In order of priority: the requested ones, the extremes of
-- each sortable column and some of each status, and then a pseudo-random sample that keeps a series' windows together.
WITH prioritized AS (
    SELECT unnest(flatten([{fit_extremes}])) FROM all_fits GROUP BY response
    UNION
    SELECT unnest(flatten([{term_extremes}])) FROM all_terms GROUP BY response, term, is_test
    UNION
    SELECT unnest(arg_min(position, hash(position), {extreme_count})) FROM all_fits GROUP BY status
)
SELECT position
FROM all_fits
ORDER BY NOT list_contains([{requested}]::BIGINT[], position), position NOT IN (FROM prioritized), hash({sampling_keys}), position DESC
LIMIT {max_fits}
