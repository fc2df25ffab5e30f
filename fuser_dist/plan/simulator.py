"""`Simulator`: the clocks of the compute stream and the communication stream."""

from fuser_dist.ir.target import Rates


class Simulator:
    """Plays kernels, transfers and waits in the order in which they are launched.

    The overlap pass tries out orders on it, and a plan's timeline comes from it. Compute has come
    to `now`, and the link is busy until `link`.
    """

    def __init__(self, rates: Rates) -> None:
        self.share = rates.transfer_share
        self.now = self.link = 0.0

    def compute(self, seconds: float) -> float:
        """Runs a kernel that takes `seconds` alone, and returns when it ends."""
        self.now += seconds + self.delay(seconds, max(self.link - self.now, 0.0))
        return self.now

    def delay(self, seconds: float, busy: float) -> float:
        """What such a kernel loses if the link is `busy` for that long from its start.

        A transfer holds some multiprocessors. The kernel waits for them or does without them,
        whichever is quicker.
        """
        return min(busy, seconds * self.share / (1 - self.share))

    def transfer(self, seconds: float) -> tuple[float, float]:
        """Queues a transfer behind all earlier steps, and returns when it starts and ends."""
        start = max(self.now, self.link)
        self.link = start + seconds
        return start, self.link

    def wait(self, until: float) -> float:
        """Holds up compute until then, and returns for how long."""
        before, self.now = self.now, max(self.now, until)
        return self.now - before
