import os
import socket
import subprocess
from pathlib import Path

import dask
import polars as pl
import pytest
from distributed import Client, LocalCluster, Security

import groupfit
from groupfit.execution import dask as cluster
from oracle import assert_all_within_error_bounds, assert_same_fits, make_ill_conditioned_groups, make_regression_data
from panels import DESIGNS, SE_OPTIONS, assert_matches_dummy_regression, make_panel

pytestmark = pytest.mark.slow  # starts a cluster

MODEL = {"x": "x", "y": "y", "by": "g"}
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **LOOPBACK) as local_cluster,
        Client(local_cluster, set_as_default=False) as dask_client,
    ):
        yield dask_client


def write_files(data, file_count, layout="parquet"):
    Path("data").mkdir(exist_ok=True)
    for index, rows in enumerate(data.iter_slices(len(data) // file_count + 1)):
        getattr(rows, f"write_{layout}")(f"data/{index}.{layout}")


@pytest.mark.parametrize("layout", ["parquet", "csv", "one huge file", "one huge stream"])
def test_cluster_fits_stay_within_error_bounds(client, monkeypatch, layout):
    monkeypatch.setattr(cluster, "CELLS_PER_BUCKET", 100)
    data = make_ill_conditioned_groups(1)
    if layout.startswith("one"):
        Path("data").mkdir()
        data.write_parquet("data/a.parquet" if layout.endswith("file") else "data/[a].parquet", row_group_size=100)
    else:
        write_files(data, 7, layout)
    shard_counts, split_into_shards = [], cluster._split_into_shards

    def count_shards(*arguments):
        shards = list(split_into_shards(*arguments))
        shard_counts.append(len(shards))
        return shards

    monkeypatch.setattr(cluster, "_split_into_shards", count_shards)
    assert_all_within_error_bounds(groupfit.fit("data", cluster=client.scheduler.address, **MODEL).fits, data)
    assert min(shard_counts) > 2


@pytest.mark.parametrize(
    "options",
    [
        {"x": ["x", "z"], "y": ["y", "w"]},
        {"se": "hc3", "weights": "w"},
        {"time": "t", "window": 2},
        {"by": [], "by_file": True},
        {"by": []},
    ],
    ids=str,
)
def test_every_model_equals_the_local_result(client, options):
    write_files(make_regression_data(0).with_columns(t=pl.int_range(pl.len()) // 100), 5)
    remote = groupfit.fit("data", cluster=client.scheduler.address, **MODEL | options)
    assert_same_fits(remote.fits, groupfit.fit("data", **MODEL | options).fits)


def test_refresh_with_a_late_type_change_equals_the_local_result(client):
    write_files(make_regression_data(0), 20)
    groupfit.fit("data", cluster=client.scheduler.address, out="out", **MODEL)
    Path("data/new.csv").write_text("g,x,y\n" + "1,1,1\n" * 20_000 + "1,2.5,1\n")
    result = groupfit.fit("data", cluster=client.scheduler.address, out="out", **MODEL)
    assert (result.summary["files_read"], result.summary["files_reused"]) == (1, len(os.listdir("data")) - 1)
    assert_same_fits(result.fits, groupfit.fit("data", **MODEL).fits)


def test_task_of_a_killed_worker_is_retried(client):
    def install_fault(marker):
        import os
        import signal

        from groupfit.execution import dask as cluster

        aggregate_rows = cluster.aggregate_rows

        def aggregate_and_crash(scan):
            stats = aggregate_rows(scan)
            cluster.aggregate_rows = aggregate_rows
            try:
                os.mkdir(marker)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
            return stats

        cluster.aggregate_rows = aggregate_and_crash

    write_files(make_regression_data(0), 8)
    client.run(install_fault, os.path.abspath("killed"))
    remote = groupfit.fit("data", cluster=client.scheduler.address, **MODEL)
    assert Path("killed").exists()
    assert_same_fits(remote.fits, groupfit.fit("data", **MODEL).fits)
    client.wait_for_workers(2, timeout=60)


@pytest.mark.parametrize(
    ("target", "name", "fake", "pattern"),
    [
        ("groupfit.execution.dask", "VERSION", "0.0.1", "version 0.0.1 of groupfit"),
        ("os.path", "getsize", len, "0.parquet is missing there"),
    ],
)
def test_error_names_an_incompatible_worker(client, target, name, fake, pattern):
    def replace_attribute(target, name, value):
        import importlib

        module = importlib.import_module(target)
        original = getattr(module, name)
        setattr(module, name, value)
        return original

    write_files(make_regression_data(0), 1)
    worker = next(iter(client.nthreads()))
    original = client.run(replace_attribute, target, name, fake, workers=[worker])[worker]
    try:
        with pytest.raises(groupfit.DataError, match=f"{worker}.*{pattern}"):
            groupfit.fit("data", cluster=client.scheduler.address, **MODEL)
    finally:
        client.run(replace_attribute, target, name, original, workers=[worker])


def test_unreachable_scheduler_raises_data_error(monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.5)
    write_files(make_regression_data(0), 1)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        with pytest.raises(groupfit.DataError, match="No Dask scheduler responds"):
            groupfit.fit("data", cluster=f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}", **MODEL)


@pytest.mark.parametrize("name", ["file_row_number", "File_Row_Number", "FILE_INDEX"])
def test_column_named_like_a_duckdb_virtual_column_does_not_affect_sharding(client, name):
    make_regression_data(0).with_columns(pl.lit(7).alias(name)).write_parquet("a.parquet", row_group_size=20)
    remote = groupfit.fit("a.parquet", cluster=client.scheduler.address, **MODEL)
    assert_same_fits(remote.fits, groupfit.fit(make_regression_data(0), **MODEL).fits)


@pytest.mark.parametrize(("design", "se"), [("category", "newey-west"), ("effect", "hc1"), ("two effects", "two ways")])
def test_categories_and_effects_match_dummy_regression(client, monkeypatch, design, se):
    monkeypatch.setattr(cluster, "CELLS_PER_BUCKET", 100)
    data, model = make_panel(0), DESIGNS[design] | SE_OPTIONS[se] | {"y": ["y", "v"], "weights": "w"}
    write_files(data, 6)
    assert_matches_dummy_regression(
        groupfit.fit("data", by="g", cluster=client.scheduler.address, **model), data, **model
    )


def test_cluster_without_workers_times_out_unless_it_scales_up(monkeypatch):
    write_files(make_regression_data(0), 2)
    with LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK) as local_cluster:
        with monkeypatch.context() as patch, pytest.raises(groupfit.DataError, match="has had no worker"):
            patch.setattr(cluster, "NO_WORKER_TIMEOUT_SECONDS", 0.5)
            groupfit.fit("data", cluster=local_cluster.scheduler_address, **MODEL)
        local_cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        remote = groupfit.fit("data", cluster=local_cluster.scheduler_address, **MODEL)
    assert_same_fits(remote.fits, groupfit.fit("data", **MODEL).fits)


def test_error_names_the_tls_misconfiguration(client, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 1)
    write_files(make_regression_data(0), 1)
    for name in ("own", "other"):
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -keyout {name}.key -out {name}.pem"
        subprocess.run(command.split(), check=True, capture_output=True, timeout=60)

    def make_tls_config(authority, identity, roles=("client",)):
        file_count = {
            f"{role}.{part}": f"{identity}.{suffix}"
            for role in roles
            for part, suffix in (("cert", "pem"), ("key", "key"))
        }
        return {
            f"distributed.comm.tls.{key}": path for key, path in (file_count | {"ca-file": f"{authority}.pem"}).items()
        }

    with dask.config.set(make_tls_config("own", "own", ("client", "scheduler", "worker"))):
        security = Security(require_encryption=True)
    with LocalCluster(n_workers=0, security=security, protocol="tls://", **LOOPBACK) as local_cluster:
        address = local_cluster.scheduler_address
        for target, config, pattern in [
            (address, {}, "needs TLS certificates"),
            (address, make_tls_config("own", "absent"), "needs TLS certificates"),
            (address, make_tls_config("other", "own"), "TLS .* failed.*CERTIFICATE_VERIFY_FAILED"),
            (address, make_tls_config("own", "other"), "TLS"),
            (address.replace("tls:", "tcp:"), {}, "specify tls://"),
            (client.scheduler.address.replace("tcp:", "tls:"), make_tls_config("own", "own"), "TLS"),
        ]:
            with dask.config.set(config), pytest.raises(groupfit.DataError, match=pattern):
                groupfit.fit("data", cluster=target, **MODEL)
