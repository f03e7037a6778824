"""Rank snapshots rebuilt from /metrics, which is all that a watcher serves over the network."""

import http.client
import re
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from exporter.model.snapshots import POINT_TO_POINT, Group, Operation, Rank, State
from exporter.outputs import metrics
from exporter.ranges import format_ranks

DEADLINE = 5.0
MAX_BYTES = 64 << 20
_NUMBERS = {
    metrics.STEP.name: ("step", int),
    metrics.STEPS.name: ("steps", int),
    metrics.WORLD_SIZE.name: ("world_size", int),
    metrics.STALLED.name: ("stalled", float),
    metrics.QUIET.name: ("quiet", float),
    metrics.IDLE_LIMIT.name: ("idle_limit", float),
    metrics.BUSY_LIMIT.name: ("busy_limit", float),
    metrics.COMPUTING.name: ("computing", bool),
    metrics.CAN_STALL.name: ("can_stall", bool),
    metrics.ENDING.name: ("ending", bool),
}


def fetch(target: str) -> list[Rank]:
    """`target` is a URL, HOST:PORT or HOST. Raises ValueError with the reason."""
    url = target if "://" in target else f"http://{target}{'' if ':' in target else ':9464'}"
    if not url.startswith(("http://", "https://")):
        raise ValueError("expected an http:// or https:// URL")
    url += "/metrics" if url.count("/") == 2 else ""
    deadline, body = time.monotonic() + DEADLINE, bytearray()
    # Nodes are reached directly, as Prometheus reaches them.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, timeout=DEADLINE) as reply:
            while data := reply.read1(1 << 20):
                body += data
                if len(body) > MAX_BYTES or time.monotonic() > deadline:
                    raise ValueError(f"the reply exceeds {MAX_BYTES >> 20} MiB or {DEADLINE:.0f} s")
    except (OSError, http.client.HTTPException) as error:
        raise ValueError(str(getattr(error, "reason", error))) from None
    try:
        families = text_string_to_metric_families(body.decode())
        ranks = ranks_of(sample for family in families for sample in family.samples)
    except (ValueError, KeyError, IndexError, OverflowError):
        ranks = []
    if not ranks:
        raise ValueError("it serves no ranks of hang-exporter")
    return ranks


def ranks_of(samples: Iterable[Sample]) -> list[Rank]:
    by_rank = defaultdict(list)
    for sample in samples:
        labels = sample.labels
        if sample.name.startswith("pytorch_") and "rank" in labels and "run" in labels:
            by_rank[labels["run"], labels.get("world", ""), int(labels["rank"])].append(sample)
    ranks, firsts = [], dict[tuple[str, str], Rank]()
    for (run, world, number), own in by_rank.items():
        rank = Rank(run=run, world=world, rank=number)
        # In a large world, the node's first rank speaks for those that export no limit.
        rank.idle_limit = firsts.setdefault((run, world), rank).idle_limit
        ranks.append(_rank(rank, own))
    return ranks


def complete_world(ranks: list[Rank]) -> None:
    """Fill in what only all nodes together show: the world's size and the groups' members."""
    size = max(rank.world_size for rank in ranks)
    seen = defaultdict(list)
    for rank in ranks:
        rank.world_size = size
        for name in rank.groups:
            seen[name].append(rank.rank)
    members = {name: _members(name, size, numbers) for name, numbers in seen.items()}
    for rank in ranks:
        rank.groups = {n: replace(group, members=members[n]) for n, group in rank.groups.items()}


def _members(group: str, world_size: int, seen: list[int]) -> str:
    if group.startswith("default_pg"):
        return f"0-{world_size - 1}"
    named = re.search(r"\[([0-9]{1,6}(?:[-,/][1-9][0-9]{0,5})*)\](#\d+)?$", group)
    return named[1] if named else format_ranks(seen, compact=True)


def _rank(rank: Rank, samples: list[Sample]) -> Rank:
    positions: dict[str, int] = defaultdict(int)
    known_positions = {}
    for name, labels, value, *_ in samples:
        if name in _NUMBERS:
            field, kind = _NUMBERS[name]
            setattr(rank, field, kind(value))
        elif name == metrics.STATE.name:
            rank.host, rank.attempt = labels.get("host", ""), int(labels.get("attempt", 0))
            rank.state = next((s for s in get_args(State) if s == labels["state"]), "running")
        elif name == metrics.PHASE.name:
            rank.phase = labels["phase"]
        elif name == metrics.SITE.name:
            rank.site, rank.trace_id = labels.get("site", ""), labels.get("trace_id", "")
        elif name == metrics.PENDING.name:
            rank.waits = rank.pending = (_operation(labels),)
        elif name == metrics.GROUP_POSITION.name:
            known_positions[labels["group"]] = int(value)
        elif name == metrics.ISSUED.name:
            positions[labels["group"]] += int(value)
        elif name == f"{metrics.LATENCY.name}_count" and labels["op"] in POINT_TO_POINT:
            positions[labels["group"]] -= int(value)
    for wait in rank.waits:
        positions[wait.group] -= wait.is_transfer
        rank.waits = rank.pending = (replace(wait, age=rank.quiet),)
    rank.groups = {
        name: Group(name, "", position) for name, position in (positions | known_positions).items()
    }
    return rank


def _operation(labels: dict[str, str]) -> Operation:
    details = labels["signature"].partition("(")[2].removesuffix(")")
    peer = int(labels["peer"]) if "peer" in labels else None
    # The details are only compared and shown, so they need not be taken apart.
    return Operation(labels["group"], labels["op"], int(labels["seq"]), details, root=peer)
