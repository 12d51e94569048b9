-- The totals of predict --sum-by, from each fit's part of them. The rows without a prediction have the series -1.
SELECT
    {keys:identifier},
    sum(COLUMNS(* EXCLUDE ({keys:identifier}, series))) AS '\0',
    pow(sum(sqrt(prediction_uncertainty)), 2) AS dependent_uncertainty,
    count(*) FILTER (series >= 0) AS fit_count,
    count(DISTINCT series) FILTER (series >= 0) AS series_count
FROM parts
GROUP BY {keys:identifier}
ORDER BY {keys:identifier}
