"""Count the S3 requests of some jobs against the tests' mock: PYTHONPATH=tests python benchmarks/s3_requests.py"""

import tempfile
from contextlib import chdir

from s3_mock import READ_JOBS, make_publish_job, serve_s3

if __name__ == "__main__":
    print("| Job | In sequence | In all |\n|---|---|---|")
    for name, prepare in (READ_JOBS | {"publishing one file": make_publish_job}).items():
        with serve_s3() as mock, tempfile.TemporaryDirectory() as directory, chdir(directory):
            print("| {} | {} | {} |".format(name, *mock.count_requests(prepare(mock), 0.03)))
