"""What `Store` promises, on a real Redis and a real MongoDB."""

import random
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rl_engine.distributed.store import MAX_BYTES, Unreachable, connect
from rl_engine.errors import UserError
from tests.distributed.databases import ESCAPED, PASSWORD, certify, free_port


def drain(store):
    while found := store.peek():
        store.take([found[0]])
        yield found


def test_an_empty_run(store):
    assert (store.peek(), store.fetch("weights"), store.notes()) == (None, None, {})
    for call in (store.take, store.acknowledge, store.missing):
        assert not call([])
    store.post({})
    store.rewind()
    assert store.backlog() == (0, 0)


def test_trajectories_leave_in_order_and_only_when_acknowledged(store):
    sent = [(key, key.encode() + b"\0\xff") for key in ("b/10", "a/2", "é $.{x}/1", "b/9")]
    assert all(store.put(key, payload, 10) for key, payload in sent)
    assert store.peek() == store.peek() == sent[0]
    assert list(drain(store)) == sent
    assert store.backlog() == (0, 4)
    store.acknowledge(["a/2", "never/0"])
    assert store.missing(["b/9", "a/2", "b/10", "never/0"]) == ["a/2", "never/0"]
    store.put("c/0", b"", 10)
    store.rewind()
    assert list(drain(store)) == [sent[0], *sent[2:], ("c/0", b"")]


def test_a_repeated_put_adds_nothing_even_when_full_or_taken(store):
    assert store.put("a/0", b"first", 1)
    assert store.put("a/0", b"second", 1)
    assert not store.put("a/1", b"x", 1)
    assert list(drain(store)) == [("a/0", b"first")]
    assert store.put("a/0", b"third", 1)
    assert store.backlog() == (0, 1)
    assert store.put("a/1", b"x", 1)


def test_it_follows_a_plain_list_through_random_calls(store):
    draw, held = random.Random(0), {}
    for _ in range(150):
        key, call = f"s/{draw.randrange(12)}", draw.choice("pppttar")
        if call == "p":
            fits = key in held or sum(held.values()) < 4
            assert store.put(key, key.encode(), 4) == fits
            if fits:
                held.setdefault(key, True)
        elif call == "t":
            store.take([key])
            held |= {key: False} if key in held else {}
        elif call == "a":
            store.acknowledge([key])
            held.pop(key, None)
        else:
            store.rewind()
            held = dict.fromkeys(held, True)
        waiting = [key for key in held if held[key]]
        assert store.backlog() == (len(waiting), len(held) - len(waiting))
        assert store.peek() == ((waiting[0], waiting[0].encode()) if waiting else None)


def test_racing_samplers_keep_to_the_limit(store):
    keys = [f"{sampler}/{n}" for n in range(10) for sampler in "abcdefgh"]
    with ThreadPoolExecutor(8) as pool:
        accepted = list(pool.map(lambda key: store.put(key, b"x", 5), keys))
    assert 1 <= sum(accepted) <= 5
    assert {key for key, _ in drain(store)} == {k for k, x in zip(keys, accepted, strict=True) if x}


def test_weights_are_fetched_only_when_their_version_differs(store):
    store.publish("weights", 7, b"seven")
    assert store.fetch("weights") == store.fetch("weights", 6) == (7, b"seven")
    assert store.fetch("weights", 7) is None
    store.publish("weights", 0, b"after a resume")
    assert store.fetch("weights", 7) == (0, b"after a resume")
    store.publish("weights", 0, None)
    assert store.fetch("weights") is None


def test_signals_and_notes(store):
    for signal in ("pause", "resume", "stop"):
        store.signal(signal)
        assert store.notes() == {"signal": signal}
    with pytest.raises(UserError, match="pause, resume, stop"):
        store.signal("halt")
    store.post({"a.$b/c": {"$x.y": [2**70, 0.35]}, "signal": None})
    assert store.notes() == {"a.$b/c": {"$x.y": [2**70, 0.35]}}


def test_runs_are_kept_apart(database, store, run_name):
    with closing(connect(database.url, run_name + "x")) as other:
        for run, text in ((store, b"one"), (other, b"two")):
            assert run.put("a/0", text, 1)
            run.publish("weights", 1, text)
        store.signal("stop")
        assert other.notes() == {}
        store.clear()
        assert (store.peek(), store.fetch("weights"), store.notes()) == (None, None, {})
        assert (other.peek(), other.fetch("weights")) == (("a/0", b"two"), (1, b"two"))
        other.clear()


def test_payloads_past_a_mongodb_document(store):
    large = random.Random(0).randbytes(17 << 20)
    assert store.put("a/0", large, 1)
    assert store.peek() == ("a/0", large)
    for version, payload in enumerate([large, large[::-1], b"small"]):
        store.publish("weights", version, payload)
        assert store.fetch("weights") == (version, payload)
    for call in (lambda x: store.put("a/1", x, 9), lambda x: store.publish("weights", 9, x)):
        with pytest.raises(UserError, match="limit is 128 MiB"):
            call(bytes(MAX_BYTES + 1))


@pytest.mark.parametrize("database", ["mongo"], indirect=True)
def test_no_piece_of_a_payload_outlives_it(store, monkeypatch):
    monkeypatch.setattr("rl_engine.distributed.store.mongo_store._PIECE_BYTES", 4)

    def pieces():
        return store._pieces.count_documents({"run": store._run})

    store.put("a/0", b"0123456789", 1)
    assert not store.put("a/1", b"9876543210", 1)
    assert pieces() == 3
    store.acknowledge(["a/0"])
    for version in range(10):
        store.publish("weights", version, b"%8d" % version)
    assert pieces() == 2 * 3  # the last few stay, for a reader that has begun on them
    store.publish("weights", 0, None)
    assert pieces() == 0


def test_tls_checks_the_servers_certificate(database, store, run_name, tmp_path):
    store.put("a/0", b"x", 1)
    with closing(connect(database.url_with(trusted=database.certificate), run_name)) as secure:
        assert secure.peek() == ("a/0", b"x")
    stranger = database.url_with(trusted=certify(tmp_path, "stranger")[0])
    with closing(connect(stranger)) as secure, pytest.raises(UserError, match="CERTIFICATE_VERIFY"):
        secure.notes()


def test_no_error_holds_the_password(database):
    closed = database.url.replace(f":{database.port}", f":{free_port()}")
    option = "&" if "?" in database.url else "?"
    cases = [
        (database.url_with(ESCAPED + "x"), UserError, "(?i)password|authentication"),
        (database.url_with(PASSWORD), UserError, "%40"),
        (database.url.replace(f":{database.port}", ":port"), UserError, "(?i)port"),
        (f"{database.url}{option}socket_timeout=x&tls=true&ssl=false", UserError, "cannot use"),
        (closed, Unreachable, "cannot reach"),
    ]
    for url, kind, cause in cases:
        with pytest.raises(kind, match=cause) as caught, closing(connect(url)) as store:
            store.notes()
        shown = "".join(traceback.format_exception(caught.value))
        assert "s3cr" not in shown
        assert "w0rd" not in shown


@pytest.mark.parametrize("option", ["decode_responses=True", "protocol=2", "protocol=3"])
def test_a_url_that_other_programs_share_still_gives_bytes(database, store, run_name, option):
    if not database.url.startswith("redis"):
        pytest.skip("these are options of Redis")
    store.put("a/0", b"\xff", 1)
    store.publish("weights", 3, b"\xfe")
    store.post({"note": 1})
    with closing(connect(f"{database.url}?{option}", run_name)) as other:
        assert (other.peek(), other.notes()) == (("a/0", b"\xff"), {"note": 1})
        assert (other.fetch("weights"), other.fetch("weights", 3)) == ((3, b"\xfe"), None)
        assert other.missing(["a/0", "a/1"]) == ["a/1"]


def test_the_same_client_goes_on_after_a_restart(database, store):
    store.put("a/0", b"x", 1)
    database.stop(kill=False)
    with pytest.raises(Unreachable):
        store.peek()
    database.start()
    assert store.peek() == ("a/0", b"x")
