"""The process group that `parallelize` starts."""

from tests.support import mpiexec

# The first hook to be registered is the last to run. It asks as NCCL's monitor thread does.
ASKS_LATE = """
import atexit, datetime, time

@atexit.register
def ask():
    time.sleep(0.5)
    store.set_timeout(datetime.timedelta(seconds=1))
    print("found", store.check(["key"]), flush=True)

import torch
import fuser_dist as fuser
from fuser_dist.torch import parallelize

parallelize(torch.nn.Linear(2, 2), fuser.DeviceMesh([0, 1]), {})
store = torch.distributed.distributed_c10d._get_default_store()
store.set("key", "value")
"""


def test_the_store_lasts_until_every_rank_is_gone(tmp_path):
    done = mpiexec(2, "-c", ASKS_LATE, env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 0 and done.stdout.count("True") == 2, done.stderr
    assert not list(tmp_path.glob("fuser_dist-store-*"))
