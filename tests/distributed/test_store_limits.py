"""A database that is full, short of memory or too old."""

from contextlib import closing

import pymongo
import pytest
import redis

from rl_engine.distributed.store import Unreachable, connect
from rl_engine.distributed.store.connection import connect_within
from rl_engine.errors import UserError
from tests.distributed import counting, databases
from tests.distributed.fleets import sent_by

on_redis = pytest.mark.parametrize("database", ["redis"], indirect=True)
on_mongo = pytest.mark.parametrize("database", ["mongo"], indirect=True)
PAYLOAD = bytes(100_000)


@pytest.fixture
def leave_room(database, store):
    """Sets Redis's `maxmemory` to so many bytes more than it uses."""
    database.restart("empty")  # Buffers from earlier tests would be freed later, and add room.
    with redis.Redis.from_url(database.url) as client:
        yield lambda room: client.config_set("maxmemory", client.info()["used_memory"] + room)
        client.config_set("maxmemory", 0)


@on_redis
def test_a_full_redis_still_lets_the_trainer_free_it(store, leave_room):
    store.publish("weights", 1, b"old")
    keys = [f"a/{number}" for number in range(20)]
    assert all(store.put(key, PAYLOAD, 100) for key in keys)
    leave_room(-500_000)
    assert not store.put("a/20", PAYLOAD, 100)
    assert store.notes() == {"full": True}
    with pytest.raises(Unreachable, match="is full"):
        store.publish("kept/1", 1, b"another")

    store.post({"full": None, "signal": "pause"})
    store.publish("weights", 2, b"new")
    store.take(keys)
    store.rewind()
    assert (store.fetch("weights"), store.notes()) == ((2, b"new"), {"signal": "pause"})
    assert (store.backlog(), store.peek()) == ((20, 0), ("a/0", PAYLOAD))
    store.acknowledge(keys)
    assert store.put("a/20", PAYLOAD, 100)


@on_redis
def test_room_that_reading_cannot_free(store, leave_room):
    leave_room(500_000)
    with pytest.raises(UserError, match="can never fit"):
        store.put("a/0", PAYLOAD * 100, 1)
    leave_room(-100_000)
    with pytest.raises(Unreachable, match="is full"):
        store.put("a/0", b"x", 1)


@on_redis
def test_a_run_sends_far_more_than_redis_can_hold(fleet, leave_room):
    env, steps = f"{counting.__file__}:Counting", 100 * 1024
    leave_room(1_000_000)
    trainer = fleet.train(
        "sac",
        env,
        f"--steps {steps} --num-envs 8 --hidden-sizes 8 --batch-size 8 --updates-per-step 0.0002 "
        "--buffer-size 1000 --log-every 1024 --checkpoint-every 0",
    )
    sampler = fleet.sample(env, f"--num-envs 8 --trajectory-steps 128 --steps {steps}", tag=1)
    assert sent_by(sampler) == (100, steps)
    trainer.finish()
    last = fleet.lines[-1]
    assert (last["env_steps"], last["store/trajectories"]) == (steps, 100)
    assert max(line["store/unacknowledged"] for line in fleet.lines) < 50


def test_a_redis_without_the_commands_of_6_2_is_refused(tmp_path):
    server = databases.Redis(tmp_path)
    server.options = ["--rename-command", "ZMSCORE", ""]
    try:
        with pytest.raises(UserError, match=r"must be Redis 6\.2 or later"):
            server.start()  # which waits until a store's first call is answered
    finally:
        server.stop()


@on_mongo
@pytest.mark.parametrize(
    ("code", "words"), [(14031, "is full"), (371, "is full"), (365, "cannot reach")]
)
def test_mongodb_without_room_is_waited_for(database, store, code, words):
    with pymongo.MongoClient(database.url) as client:
        fault = {"failCommands": ["insert"], "errorCode": code}
        client.admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=fault)
    with pytest.raises(Unreachable, match=words):
        store.put("a/0", b"x", 1)
    assert store.put("a/0", b"x", 1)


@on_mongo
def test_what_a_sampler_sent_before_leaving_survives_a_crash(database, store, run_name):
    keys = [f"a/{number}" for number in range(10)]
    with closing(connect(database.url, run_name)) as sampler:
        assert all(sampler.put(key, b"x", 10) for key in keys)
    database.restart()
    with closing(connect_within(database.url, run_name, 120)) as again:
        assert again.missing(keys) == []
