"""Progress on its way to another process."""

from shardmill import progress
from shardmill.progress import Advance, Note, Sender


def test_close_advances_go_as_one_and_none_is_lost_or_overtaken(monkeypatch):
    now, sent = [100.0], []
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    send = Sender(sent.append)
    for rows in (1, 2, 4):
        send(Advance(rows, 0.125))
    assert sent == [Advance(1, 0.125)]
    now[0] += 1
    for message in (
        Advance(8, 0.125),
        Advance(16, 0.125),
        Note("news"),
        Advance(32, 0),
        Advance(64, 0),
        None,
    ):
        send(message)
    late = [Advance(16, 0.125), Note("news"), Advance(32, 0), Advance(64, 0), None]
    assert sent == [Advance(1, 0.125), Advance(14, 0.375), *late]
