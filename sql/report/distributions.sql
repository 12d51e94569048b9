-- One list of values per histogram, with the number of distinct base levels that the values are relative to.
SELECT response, term, is_test, 'estimate', {base_count}, list(estimate) FROM all_terms GROUP BY ALL
UNION ALL
SELECT response, term, is_test, 'p', 0, list(p) FROM all_terms WHERE is_test GROUP BY ALL
