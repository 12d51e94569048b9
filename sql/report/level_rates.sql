-- The observed mean of y at each level of one category in each selected fit, per unit of exposure if there is an offset.
SELECT fit, s.{level:identifier} AS level,
    sum(s.{weight:identifier} * s.y_origin + s.sum_y) / nullif(sum(s.{weight:identifier} * {exposure}), 0) AS rate
FROM stats AS s
JOIN all_fits AS f ON {key_match:sql}
JOIN selected_fits USING (position)
WHERE s.n > 0 AND {is_fitted}
GROUP BY ALL
