"""Locks keep others out, and end with their process."""

from kit import holding

from earful.io import locks


def test_readers_share_a_lock_that_they_cannot_write(tmp_path):
    lock = tmp_path / ".readers.lock"
    lock.touch()
    with holding(lock, "LOCK_SH"):
        assert not locks.is_free(lock)
    assert locks.is_free(lock)  # Its holder was killed.
    lock.chmod(0o444)
    with locks.shared(lock), locks.shared(lock):
        lock.chmod(0o644)
        assert not locks.is_free(lock)
    assert locks.is_free(lock)
