-- The functions that an expression may not call, each with the reason. name/1 is only the one-argument overload.
SELECT DISTINCT
    function_name,
    CASE WHEN function_type = 'aggregate' THEN 'an aggregate' ELSE 'which is not deterministic' END
FROM duckdb_functions()
WHERE function_type = 'aggregate'
    OR stability = 'VOLATILE'
    OR (function_type = 'macro' AND regexp_matches(macro_definition, '(?i)select|current_'))
    OR regexp_matches(function_name, '^(get_)?current_|^getvariable$|^getenv$|^txid_')
UNION ALL
VALUES ('age/1', 'which reads the clock (pass now() as a second argument)')
