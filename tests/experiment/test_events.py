from earful.io.json_lines import read_lines


def test_each_start_and_end_is_an_event_also_after_half_a_line(train, exp):
    train(max_updates=2)
    with (exp / "events.jsonl").open("a") as file:
        file.write('{"event": "sta')
    train(max_updates=9, lr=1e30, clip_norm=0, max_nonfinite=1, fails=True)
    events = list(read_lines(exp / "events.jsonl"))
    assert [(event["event"], event["update"]) for event in events] == [
        ("started", 0),
        ("finished", 2),
        ("started", 2),
        ("skipped", 3),
        ("diverged", 3),
        ("failed", 3),
    ]
    assert (
        events[0]["manifests"] == ["audio_cuts_train.jsonl.gz"] and (exp / "log" / events[0]["log"]).exists()
    )
    assert events[4]["place"] in events[5]["message"]
