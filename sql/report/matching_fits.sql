-- The position of the last matching fit of each series.
SELECT max(position)
FROM (SELECT row_number() OVER () - 1, {is_match:sql}, concat_ws(',', {series_keys}) FROM fits) AS f(position, is_match, series)
WHERE is_match
GROUP BY series
ORDER BY 1
