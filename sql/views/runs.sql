-- The retained runs, newest first. A rerun without new input replaces the run that it repeated.
SELECT age, run_id, finished_at::TIMESTAMPTZ AS finished_at, COLUMNS('^(rows|groups|files)')::BIGINT
FROM (VALUES {rows:sql}) AS runs (age, run_id, finished_at, rows_used, rows_dropped, groups, groups_ok, files)
