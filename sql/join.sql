-- A left join to a lookup table. An unmatched row keeps its key as a hash, which a later run looks for among the keys
-- added to the lookup, and as text, for messages.
SELECT {columns:sql},
    CASE WHEN l.on0 IS NULL THEN {key_hash:sql} END AS unmatched{lookup_index},
    CASE WHEN l.on0 IS NULL THEN {key_text:sql} END AS unmatched_key{lookup_index}
FROM {source:sql} AS s
LEFT JOIN lookup{lookup_index} AS l ON {condition:sql}
