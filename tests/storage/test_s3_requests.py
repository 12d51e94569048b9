import boto3
import pytest

import s3_mock
from groupfit.runtime import s3


@pytest.mark.slow
def test_publishing_needs_fewer_than_20_sequential_requests(mock):
    source, request_counts = s3_mock.upload_directory({}), []
    for seed in (0, 1, 2, None):  # a first run, two refreshes, and one that finds nothing new
        if seed is not None:
            content = s3_mock.encode_parquet(s3_mock.make_rows(seed))
            boto3.Session().client("s3").put_object(**s3.split_address(f"{source}/{seed}.parquet"), Body=content)
        request_counts.append(
            mock.count_requests(lambda: s3_mock.fit_line(source, out=f"{source}-out", keep_runs=1), 0.1)
        )
    assert max(request_counts)[0] < 20
