"""A step is finished while its inputs and what it wrote stay the same."""

from earful.io.identity import file_digest
from earful.io.journal import Journal


def test_a_step_stays_finished_until_its_key_or_its_output_changes(tmp_path):
    def journal():
        return Journal(tmp_path / "journal", outputs=lambda result: file_digest(tmp_path / result[0]))

    with journal().recording() as record:
        for name in "abc":
            (tmp_path / name).write_text(name)
            record(name, (name, 1))
    (tmp_path / "b").write_text("damaged")
    assert journal().finished({"a", "b", "new"}) == {"a": ["a", 1]}
    assert journal().finished({"c"}) == {"c": ["c", 1]}


def test_damaged_and_stale_lines_go_when_the_next_step_is_recorded(tmp_path):
    path = tmp_path / "journal"
    with Journal(path).recording() as record:
        for key in ("kept", "stale", "edited"):
            record(key, key.upper())
    path.write_text(path.read_text().replace("EDITED", "WRONG") + '3\n["half')
    journal = Journal(path)
    assert journal.finished({"kept", "edited"}) == {"kept": "KEPT"}
    journal.finish("new")
    assert Journal(path).finished({"kept", "stale", "new"}) == {"kept": "KEPT", "new": None}
