import pytest

from groupfit.errors import BusyError
from groupfit.storage.local import LocalStorage
from groupfit.storage.local_committer import LocalCommitter


def acquire_lock():
    return LocalCommitter(LocalStorage("out")).acquire_lock()


def test_lock_excludes_another_writer_until_it_is_released():
    with acquire_lock(), pytest.raises(BusyError), acquire_lock():
        pass
    with acquire_lock():
        pass
