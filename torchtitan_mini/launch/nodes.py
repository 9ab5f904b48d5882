"""This module connects a job's launchers, one on each node, so that they agree on the cause of a failure.

The launchers share torchrun's TCPStore. Node 0 hosts the store and makes every decision, so the traffic of the other
nodes does not grow with the size of the job.
"""

import json
import logging
import math
import signal
import socket
import threading
import time
from dataclasses import astuple, dataclass, field
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, TCPStore

from torchtitan_mini.launch.failures import Failure, Kind
from torchtitan_mini.launch.watchdog import SilenceTimer
from torchtitan_mini.runtime.inherited import RestartState
from torchtitan_mini.utils.errors import UserError

log = logging.getLogger(__name__)

# These are the keys in the store.
CLAIMS = "torchtitan_mini/claims"  # For each node number, this counts the launchers that have claimed it.
BEATS = "torchtitan_mini/beats"  # Each launcher increments its own counter as a heartbeat.
ARRIVALS = "torchtitan_mini/arrivals"  # Each launcher appends a line as it arrives.
MET = "torchtitan_mini/met"  # Node 0 sets this once all have arrived.
FAILED = "torchtitan_mini/failed"  # The first node to fail sets this, so that the others end their ranks.
ACCOUNTS = "torchtitan_mini/accounts"  # Each launcher appends its Failure once its ranks have ended.
CAUSE = "torchtitan_mini/cause"  # Node 0 sets this to the Failure that caused the others.
TOLD = "torchtitan_mini/told"  # This counts the launchers that have read the cause.

POLL_SECONDS = 0.25
# Each try to connect is this short, since TCPStore's own pauses between retries grow to a minute.
CONNECT_SECONDS = 3
# Once a failure is known, a launcher that is silent for this long counts as dead.
GONE_SECONDS = 10


@dataclass
class Nodes:
    """A Nodes object connects one launcher to the others. A job on one node needs no store."""

    count: int = 1
    own: int = 0
    """`own` is the number of this launcher's node."""
    address: str = ""
    port: int = 0
    alarm: Failure | None = None
    """`alarm` is the first failure that any node has announced, which need not be the cause."""
    _account: Failure | None = None
    _cause: Failure | None = None
    _hosts: dict[int, str] = field(default_factory=dict)
    _patience: float = math.inf
    _answers: int = 0
    _silences: SilenceTimer = field(default_factory=SilenceTimer)
    _store: TCPStore | None = None
    _thread: threading.Thread | None = None
    _leaving: threading.Event = field(default_factory=threading.Event)

    def torchrun_options(self, timeout_seconds: int) -> list[str]:
        """Return the flags with which torchrun finds the other nodes."""
        if self.count == 1:
            # This takes a free port, so that runs can share a machine.
            return ["--standalone", "--local-addr=127.0.0.1"]
        master = [f"--master-addr={self.address}", f"--master-port={self.port}"]
        return [f"--nnodes={self.count}", f"--node-rank={self.own}", *master, f"--rdzv-conf=timeout={timeout_seconds}"]

    def meet(self, seconds: int, patience: float) -> None:
        """Wait up to `seconds` for all launchers. Afterwards, one that is silent for `patience` seconds has failed."""
        deadline = time.monotonic() + seconds
        self._patience = patience
        # While the store connects, Python runs no signal handlers, so Ctrl-C would have no effect.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        log.info(f"Node {self.own} of {self.count} is waiting for the others at {self.address}:{self.port}")
        while not self._store:
            try:
                limit = timedelta(seconds=min(seconds, CONNECT_SECONDS))
                store = TCPStore(self.address, self.port, None, self.own == 0, limit, multi_tenant=True)
                store.set_timeout(timedelta(seconds=seconds))
                self._arrive(store, deadline)
                self._store = store
            except DistError as error:
                # Either node 0 has not started yet, or this was the store of the previous attempt, which has closed.
                if self.own == 0 or time.monotonic() > deadline:
                    raise self._unmet(error) from None
                time.sleep(POLL_SECONDS)
        # A call to a node that has lost power never returns, so only this thread uses the store from here on.
        self._thread = threading.Thread(target=self._keep_in_touch, args=[self._store], daemon=True)
        self._thread.start()

    def has_failed(self) -> bool:
        """Return whether any node has failed or died. Call this several times a second."""
        if self.own and self._silences.measure({0: self._answers})[0] > self._silence_limit():
            self._lose_node_0()
        return self.alarm is not None

    def agree_on_cause(self, own: Failure) -> Failure:
        """Publish this node's failure, and return the job's first one. Call this once the ranks have ended."""
        self._account = own
        self.alarm = self.alarm or own
        while self._thread and self._thread.is_alive() and not self._cause:
            self.has_failed()
            time.sleep(POLL_SECONDS)
        return min(own, self._cause or own)

    def close(self) -> None:
        self._leaving.set()
        if self._thread:
            self._thread.join(1)

    def _arrive(self, store: TCPStore, deadline: float) -> None:
        """Announce this node, wait for all others, and adopt the job's count of restarts."""
        beats = f"{BEATS}/{self.own}"
        if store.add(f"{CLAIMS}/{self.own}", 1) > 1:
            # Either another node has this number, or this is the previous attempt's store, which will soon close.
            last = store.add(beats, 0)
            while store.add(beats, 0) == last and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
            raise UserError(f"NODE_RANK: another node at {self.address}:{self.port} is number {self.own} too")
        store.add(beats, 1)
        _append(store, ARRIVALS, [self.own, socket.gethostname(), astuple(RestartState.present())])
        while not store.check([MET]):
            store.add(beats, 1)
            arrivals = _lines(store, ARRIVALS) if self.own == 0 else []
            if len(arrivals) == self.count:
                self._hosts = {node: host for node, host, _ in arrivals}
                # A node that was started again from outside has lost its count.
                attempts = (RestartState(*fields) for *_, fields in arrivals)
                attempt = max(attempts, key=lambda each: (each.restarts, -each.began))
                store.set(MET, json.dumps([self._hosts[0], astuple(attempt)]))
            elif time.monotonic() > deadline:
                raise self._unmet(f"only {len(_lines(store, ARRIVALS))} came")
            else:
                time.sleep(POLL_SECONDS)
        self._hosts[0], fields = json.loads(store.get(MET))
        RestartState(*fields).pass_on()

    def _unmet(self, reason: object) -> UserError:
        return UserError(
            f"The {self.count} nodes did not meet at {self.address}:{self.port}. Check NNODES, MASTER_ADDR and "
            f"MASTER_PORT, or raise comm.init_timeout_seconds ({str(reason).splitlines()[0]})"
        )

    def _keep_in_touch(self, store: TCPStore) -> None:
        """Send heartbeats and exchange failures, in a thread, until the cause is known or the launcher leaves."""
        has_told = False
        try:
            while not (self._cause or self._leaving.wait(POLL_SECONDS)):
                self._answers = store.add(f"{BEATS}/{self.own}", 1)
                if self._account and not has_told:
                    _append(store, ACCOUNTS, [self.own, self._account])
                    store.compare_set(FAILED, "", json.dumps(self._account))
                    has_told = True
                if not self.alarm and store.check([FAILED]):
                    self.alarm = Failure(*json.loads(store.get(FAILED)))
                if self.own == 0:
                    self._cause = self._conclude(store)
                elif has_told and store.check([CAUSE]):
                    cause = Failure(*json.loads(store.get(CAUSE)))
                    try:
                        store.add(TOLD, 1)
                    finally:
                        self._cause = cause
        except DistError:
            self._lose_node_0()

    def _conclude(self, store: TCPStore) -> Failure | None:
        """Publish and return the cause, once every node has reported its failure or died. Only node 0 calls this."""
        beats = dict(enumerate(store.multi_get([f"{BEATS}/{node}" for node in range(self.count)])))
        silences = self._silences.measure(beats)
        lost = {node: self._lost(node) for node, seconds in silences.items() if seconds > self._silence_limit()}
        if lost:
            store.compare_set(FAILED, "", json.dumps(min(lost.values())))
        if not self._account:
            return None
        told = {node: Failure(*account) for node, account in _lines(store, ACCOUNTS)}
        accounts = lost | told
        if len(accounts) < self.count:
            return None
        cause = min(accounts.values())
        store.set(CAUSE, json.dumps(cause))
        # The store ends with this launcher, so the others have to read the cause first.
        deadline = time.monotonic() + GONE_SECONDS
        while store.add(TOLD, 0) < len(told.keys() - {0}) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return cause

    def _silence_limit(self) -> float:
        return GONE_SECONDS if self.alarm else self._patience

    def _lost(self, node: int) -> Failure:
        what = f"node {node} on {self._hosts[node]} has gone, with its ranks: its launcher no longer answers"
        return Failure(Kind.LOST_NODE, time.time(), what)

    def _lose_node_0(self) -> None:
        self._cause = self._cause or self._lost(0)
        self.alarm = self.alarm or self._cause


def _append(store: TCPStore, key: str, value: object) -> None:
    store.append(key, json.dumps(value) + "\n")  # type: ignore[attr-defined]


def _lines(store: TCPStore, key: str) -> list[Any]:
    return [json.loads(line) for line in store.get(key).splitlines()] if store.check([key]) else []
