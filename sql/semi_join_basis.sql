(
    -- A wide query has a cost per vector, however few rows a join leaves in it. Materializing the rows compacts them.
    WITH compacted AS MATERIALIZED (FROM source_rows AS r SEMI JOIN basis_keys AS b ON {condition:sql})
    FROM compacted
)
