-- The fits of a back-test, with their newest bucket from the view `alarms`, and its q as holdout_q.
SELECT f.*, a.q AS holdout_q, a.bucket_start, a.observed, a.expected
FROM ({fits:sql}) AS f
LEFT JOIN alarms AS a({keys:identifier}) ON {key_match:sql}
ORDER BY position
