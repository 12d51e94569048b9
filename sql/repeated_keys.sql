-- The rows whose key occurs again at a later position. Hashes only select candidates: the keys themselves decide.
WITH stored_keys AS NOT MATERIALIZED (
    {selects:sql}
), keys AS NOT MATERIALIZED (
    SELECT file, row_index, {key_expressions} FROM stored_keys WHERE coalesce({keys:identifier}) IS NOT NULL
), repeated_hashes AS (
    SELECT hash({keys:identifier}) AS key_hash FROM keys {hash_filter} GROUP BY key_hash HAVING count(*) > 1
), candidates AS (
    SELECT row_index + shift AS position, {keys:identifier}
    FROM keys SEMI JOIN repeated_hashes ON hash({keys:identifier}) = key_hash JOIN files USING (file)
)
SELECT {columns} FROM (
    SELECT *, lead(position) OVER (PARTITION BY {keys:identifier} ORDER BY position) AS next_position FROM candidates
)
WHERE next_position IS NOT NULL
ORDER BY position
{limit}
