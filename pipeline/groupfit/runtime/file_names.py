"""The names and metadata of groupfit's output files, by which they are excluded from sources."""

INTERNAL_DIRECTORY = "_groupfit"
TABLE_NAMES = ("fits", "terms", "effects", "tests", "covariance", "stats")
POINTER_FILE = "CURRENT"
SUMMARY_FILE = "run.json"
STABLE_FILE_NAMES = (*(f"{table}.parquet" for table in TABLE_NAMES), SUMMARY_FILE, POINTER_FILE)
JOB_FILE = "job.parquet"
JOB_LOCK_FILE = f"{INTERNAL_DIRECTORY}/job.lock"  # also marks the JOB_FILE beside it as an output
OUTPUT_METADATA = {"groupfit": "output"}
