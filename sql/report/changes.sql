-- Counts of the estimates that changed since the previous run, are new, are gone, or have a different base level.
SELECT
    count(*) FILTER (abs(change) > 1e-9 * greatest(abs(estimate), se)) AS changed,  -- more than rounding error
    count(estimate) FILTER (previous_estimate IS NULL) AS new,
    count(previous_estimate) FILTER (estimate IS NULL) AS gone,
    count(estimate + previous_estimate) - count(change) AS rebased
FROM changes
