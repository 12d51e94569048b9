-- The terms of a model, computed from the loaded columns of the rows that pass --where.
SELECT
    {terms:sql}
FROM (SELECT
    {inputs:sql}
FROM {source:sql}){where_clause:sql}
