"""The client's loop in this process, where its clock can be moved."""

import os
import socket
import struct
import sys
import time

import msgspec
import numpy as np
import pytest

from tracefit.replay.client.loop import Client
from tracefit.replay.client.messages import Record, Request, Result, Settings
from tracefit.replay.client.reply import Reply

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux stamps packets")


def one_reply(server, journal, tokens):
    settings = Settings(url=f"{server.url}/v1/completions", body={}, length_fields=["max_tokens"])
    descriptor = os.open(journal, os.O_WRONLY | os.O_CREAT)
    client = Client(settings, 0, iter([Request(0, 8, tokens)]), descriptor, {})
    client.get_ready()
    client.run(time.monotonic_ns(), lambda: True, lambda: False)
    os.close(descriptor)
    data, records = journal.read_bytes(), []
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        records.append(msgspec.msgpack.decode(data[4:end], type=Record))
        data = data[end:]
    (result,) = (record for record in records if isinstance(record, Result))
    return result.status, np.frombuffer(result.token_us, np.int64), records[-1].clock_steps


def test_most_reads_of_a_long_reply_are_never_parsed(server, tmp_path, monkeypatch):
    fed, feed = [], Reply.feed
    monkeypatch.setattr(Reply, "feed", lambda self, data, t_us: fed.append(data) or feed(self, data, t_us))
    server.step_s = 0.004
    status, times, _ = one_reply(server, tmp_path / "journal", 300)
    assert (status, len(times)) == ("ok", 300)
    assert np.median(np.diff(times)) == pytest.approx(4000, rel=0.2)
    assert len(fed) < 150


@pytest.mark.parametrize("step_s", [-3600, 3600])
def test_a_step_of_the_wall_clock_in_mid_stream_moves_no_token(server, tmp_path, monkeypatch, step_s):
    reads, wall_ns, recvmsg = [], time.time_ns, socket.socket.recvmsg

    def moved_s():
        return step_s * (len(reads) >= 10)

    def stamped(self, *sizes):
        data, stamps, *rest = recvmsg(self, *sizes)
        reads.append(data)
        for index, (level, kind, stamp) in enumerate(stamps):
            seconds, nanoseconds = struct.unpack("@ll", stamp)
            stamps[index] = level, kind, struct.pack("@ll", seconds + moved_s(), nanoseconds)
        return data, stamps, *rest

    monkeypatch.setattr(time, "time_ns", lambda: wall_ns() + moved_s() * 10**9)
    monkeypatch.setattr(socket.socket, "recvmsg", stamped)
    server.step_s = 0.01
    status, times, steps = one_reply(server, tmp_path / "journal", 40)
    assert (status, len(times), steps) == ("ok", 40, 1)
    assert 0 < times[0] < times[-1] < 10e6
    assert np.median(np.diff(times[:10])) == pytest.approx(10_000, rel=0.3)
    assert np.median(np.diff(times[10:])) == pytest.approx(10_000, rel=0.3)
