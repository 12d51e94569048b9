-- Each fit's coefficients, with their adjustment across groups and their change since the previous run.
SELECT f.position, f.response, t.term, false AS is_test, {columns}
FROM {terms}
JOIN all_fits AS f ON {key_match:sql}
{changes}
