import pytest

from flatparams.versioning import Format

FORMAT = Format("thing", lambda state: {"length": state["size"]}, lambda state: {"metres": state["length"] / 100})


@pytest.mark.parametrize(
    "stored", [{"size": 50}, {"format": 1, "size": 50}, {"format": 2, "length": 50}, {"format": 3, "metres": 0.5}]
)
def test_every_earlier_format_opens(stored):
    before = dict(stored)
    assert FORMAT.opened(stored) == {"format": 3, "metres": 0.5}
    assert stored == before


@pytest.mark.parametrize(
    ("number", "cause"), [(4, "newer flatparams"), (0, "damaged"), ("1", "damaged"), (None, "damaged")]
)
def test_any_other_is_refused(number, cause):
    with pytest.raises(ValueError, match=f"This thing .*{cause}"):
        FORMAT.opened({"format": number})
