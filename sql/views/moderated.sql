-- The terms with v, the squared standard error under the posterior mean of the group's squared scale, and with
-- total_df, the degrees of freedom of v. v is NULL for a term that is excluded from pooling.
SELECT
    t.*,
    CASE WHEN t.scale > 0
        THEN (t.se / t.scale) * (t.se / t.scale) * (prior.df * prior.variance + t.scale_df * t.scale * t.scale) / greatest(prior.df + t.scale_df - 2, 1)
        WHEN t.scale = 0 THEN t.se
    END / t.bias AS v,
    prior.df + t.scale_df AS total_df
FROM ({terms:sql}) AS t
LEFT JOIN ({prior:sql}) AS prior USING ({partition:identifier})
