-- Count the rows without a match in one lookup. Also return one of their keys, and up to {max_keys} key hashes.
SELECT sum(rows)::BIGINT AS rows, (sum(rows) FILTER (hash IS NOT NULL))::BIGINT AS unmatched,
    coalesce(min(nullif(key, '')), min(key)) AS example, min(hash, {max_keys}) AS hashes
FROM (SELECT unmatched{index} AS hash, min(unmatched_key{index}) AS key, count(*) AS rows FROM joined GROUP BY ALL)
