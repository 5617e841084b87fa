"""Seeded damage to the files of a checkpoint."""

import random
import shutil

import flatparams as fp


def mutations(whole, count):
    """Cuts, and changes to one byte that is not part of a run of zeros, since formats pad with those."""
    chance = random.Random(0)
    places = [at for at in range(len(whole)) if any(whole[max(0, at - 2) : at + 3])]
    for length in chance.sample(range(len(whole)), count // 5):
        yield whole[:length]
    for at in chance.choices(places, k=count):
        yield whole[:at] + bytes([chance.randrange(256)]) + whole[at + 1 :]


def assert_damage_is_named(checkpoint, file, out, count):
    """Each damaged copy of `file` is converted, or refused in one line that names the checkpoint."""
    whole, refusals = file.read_bytes(), 0
    for changed in mutations(whole, count):
        file.write_bytes(changed)
        try:
            fp.checkpoints.average([checkpoint], out)
        except ValueError as error:
            refusals += 1
            assert checkpoint.name in str(error) and "\n" not in str(error) and not out.exists(), error
        else:
            shutil.rmtree(out) if out.is_dir() else out.unlink()
    file.write_bytes(whole)
    assert refusals >= count // 5
