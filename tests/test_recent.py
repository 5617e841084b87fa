import pytest

from flatparams.recent import Recent


@pytest.mark.parametrize(("size", "kept"), [(1, "d"), (2, "ad"), (3, "cad"), (9, "bcad")])
def test_the_keys_that_were_set_last_stay(size, kept):
    cache = Recent(size)
    for key in "abcad":
        cache[key] = key.upper()
    assert list(cache.items()) == [(key, key.upper()) for key in kept]
