import uuid

import pytest

from tracefit.analysis.store import open_store

DAY_S, MARCH_1 = 86_400, 1_772_323_200


@pytest.fixture
def store(store_path):
    return open_store(store_path)


def write_log(path, seconds, cancelled=()):
    """A request at each of these seconds from 1 March. Its id and its prompt length follow from its time."""
    rows = (
        f"{uuid.UUID(int=s)},{MARCH_1 + s}.25,{prompt_at(s)},7,{499 if s in cancelled else 200}\n"
        for s in seconds
    )
    path.write_text("request_id,timestamp,prompt_tokens,output_tokens,status\n" + "".join(rows))
    return path


def prompt_at(second):
    return 1 + second * 7919 % 10_007


@pytest.fixture
def day(tmp_path):
    """The log of a day: 30 requests."""
    return lambda n: write_log(tmp_path / f"day{n}.csv", range(n * DAY_S, n * DAY_S + 30))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 8] ^= 4
    file.write_bytes(data)


DAMAGE = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:200]),
    "flipped": flip_a_bit,
    "deleted": lambda file: file.unlink(),
}
