import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from zckpt.format.names import array_paths, escape, is_safe_key

keys = st.lists(st.sampled_from([*"aAfF02-._/\\ \u00e9\0", "zarr.json", "con", "__lock", "x" * 70]), max_size=4).map(
    "".join
)


@given(keys)
def test_a_short_key_can_be_read_back_from_its_segment(key):
    segment = escape(key)
    if key and not segment.startswith("-long-"):
        assert (
            re.sub(b"-([0-9A-F]{2})", lambda match: bytes.fromhex(match[1].decode()), segment.encode()) == key.encode()
        )


@given(st.sets(st.tuples(keys, keys), max_size=12))
@example({("a", "W"), ("a", "w"), ("A", "w"), ("a", "-57"), ("a", ""), ("a", "-empty"), ("a", "a.__lock")})
def test_paths_are_safe_and_differ_even_where_case_does_not_count(tensors):
    paths = array_paths(list(tensors))
    assert len({path.lower() for path in paths}) == len(tensors)
    for path in paths:
        assert is_safe_key(path)
        assert not re.search(r"/(__|zarr\.json(/|$)|con(\.|/|$))|\.__lock(/|$)|[^/]{121}", path, re.IGNORECASE)


@pytest.mark.parametrize(
    "key", ["", "/a", "a/", "a//b", "..", "a/../b", "./a", "a\\b", "C:a", "a\n", "a\0", "a" * 1025]
)
def test_a_key_that_could_lead_elsewhere_is_not_safe(key):
    assert not is_safe_key(key)
