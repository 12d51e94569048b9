-- The rows of the groups in `bases`, each joined to its group's origin and factor, once per response.
SELECT *, {usable:sql} AS usable
FROM (
    SELECT r.*, b.* EXCLUDE ({keys:sql}), {y_high:sql} AS y_high, {y_low:sql} AS y_low, {y_unit} AS y_unit
    FROM (SELECT *{y_lists:sql} FROM {rows:sql}) AS r
    JOIN bases AS b ON {condition:sql}
)
