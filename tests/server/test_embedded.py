"""The embedded store's file: whatever a script writes comes back, and each server gets the right one."""

import asyncio
import random
import sqlite3
from contextlib import closing

import pytest

from gmlaas import GmlaasError
from gmlaas_server.stores.embedded import Embedded
from gmlaas_server.stores.file import StoreFile
from gmlaas_server.stores.folder import claim_store

CALL = "return redis.pcall(unpack(ARGV)) and 1"
# K stands for a key, M for a member and N for a number. Keys change their type, so many calls fail.
COMMANDS = [
    *("HSET K M M M M", "HSETNX K M M", "HINCRBY K M N", "HINCRBYFLOAT K M N", "HDEL K M M"),
    *("SADD K M M", "SREM K M", "SPOP K", "SMOVE K K M", "SUNIONSTORE K K K"),
    *("ZADD K N M N M", "ZADD K NX N M", "ZADD K GT CH N M", "ZINCRBY K N M", "ZREM K M", "ZPOPMIN K"),
    *("ZREMRANGEBYSCORE K 0 N", "SET K M", "SET K M EX 1000", "INCR K", "SETBIT K N 1", "SETRANGE K N M"),
    *("BITFIELD K INCRBY u8 N N", "RPUSH K M M", "LTRIM K 0 0", "PFADD K M"),
    *("EXPIRE K 1000", "EXPIRE K 0", "PERSIST K", "UNLINK K", "RENAME K K"),
]


def opened(path):
    (embedded := Embedded()).keep_in(StoreFile(path))
    return embedded, embedded.client()


def contents(embedded):
    client = embedded._direct
    readers = {
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"zset": lambda name: client.zrange(name, 0, -1, withscores=True),
        b"list": lambda name: client.lrange(name, 0, -1),
        b"string": client.get,
    }
    return {name: (readers[client.type(name)](name), client.ttl(name) > 0) for name in client.scan_iter()}


def saved(path):
    with closing(StoreFile(path, read_only=True)) as file:
        (copy := Embedded()).load(file)
    return contents(copy)


def test_whatever_a_script_writes_comes_back(tmp_path):
    draw = random.Random(0)
    choices = {"K": "abcdefgh", "M": [b"", b"\xff\x00", b"x", b"y", b"1"], "N": range(5)}

    async def story():
        embedded, client = opened(path := tmp_path / "store.sqlite")
        for _ in range(150):
            for command in draw.choices(COMMANDS, k=20):
                words = [draw.choice(choices.get(word, [word])) for word in command.split()]
                await client.eval(CALL, 0, *words)
            await embedded.save()
            assert saved(path) == contents(embedded)

    asyncio.run(story())


def test_only_what_changed_is_saved_and_what_expired_stays_gone(tmp_path):
    async def story():
        embedded, client = opened(path := tmp_path / "store.sqlite")
        await client.eval("for i = 1, 3000 do redis.call('SADD', 'large', i) end", 0)
        await client.eval("redis.call('SETBIT', 'bitmap', 2^25, 1); redis.call('HSET', 'brief', 'old', 1)", 0)
        await embedded.save()

        before = embedded._file._db.total_changes
        await client.pipeline().sadd("large", "new").expire("large", 1000).expire("brief", 1000).execute()
        await embedded.save()
        assert embedded._file._db.total_changes - before == 3  # the member, and the two keys

        await client.pexpire("brief", 1)
        await asyncio.sleep(0.01)
        await client.hset("brief", "new", 1)
        await embedded.close()
        assert saved(path) == contents(embedded) and saved(path)[b"brief"] == ({b"new": b"1"}, False)

    asyncio.run(story())


def test_a_server_gets_its_own_store_back_and_never_one_in_use(tmp_path):
    def claimed(port, *models):
        with claim_store(tmp_path, port, {*models}) as file:
            return file.path.stem

    with claim_store(tmp_path, 8000, {"a"}):
        assert claimed(8001, "a") == "2"
    assert [claimed(8001, "a"), claimed(8000, "a")] == ["2", "1"]  # in any order
    assert [claimed(9000, "unrelated"), claimed(8001, "b"), claimed(8002, "b")] == ["3", "2", "2"]


def test_a_damaged_or_newer_store_is_refused_and_left_alone(tmp_path):
    with claim_store(tmp_path, 8000, set()) as file:
        path = file.path
    with closing(sqlite3.connect(path)) as direct:
        direct.execute("PRAGMA user_version = 2")
    for content, cause in [(path.read_bytes(), "needs a newer gmlaas"), (b"damaged" * 99, "not a database")]:
        path.write_bytes(content)
        with pytest.raises(GmlaasError, match=f"1.sqlite.*{cause}"), claim_store(tmp_path, 8000, set()):
            pass
        assert path.read_bytes() == content
