-- For each response and term, the number of fits whose q is under the rate, by sign. A joint test has no sign.
-- A rolling result has separate counts for the windows that end last.
SELECT
    t.response, term, is_test, {is_latest} AS is_latest,
    count(t.q) AS tested,
    count(*) FILTER (t.q < {rate} AND t.estimate > 0) AS positive,
    count(*) FILTER (t.q < {rate} AND t.estimate < 0) AS negative,
    count(*) FILTER (t.q < {rate} AND t.estimate IS NULL) AS rejected
FROM all_terms AS t
JOIN all_fits AS f USING (position)
GROUP BY ALL
