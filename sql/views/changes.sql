-- Each term of the current or the previous run. `change` is NULL if only one run has it, or if its base level differs.
SELECT
    {keys:sql},
    now.estimate,
    now.se,
    before.estimate AS previous_estimate,
    before.se AS previous_se,
    CASE WHEN {has_same_base} THEN now.estimate - before.estimate END AS change
FROM ({current:sql}) AS now
FULL JOIN ({previous:sql}) AS before ON {key_match:sql} AND now.term = before.term
