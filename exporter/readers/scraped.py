"""Rank snapshots rebuilt from /metrics, which is all that a watcher serves over the network."""

import http.client
import re
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import cast, get_args

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from exporter.model.snapshots import Group, Operation, Pace, Pattern, Rank, State, Straggler
from exporter.outputs import metrics
from exporter.ranges import format_ranks

DEADLINE = 5.0
MAX_BYTES = 64 << 20
# The metrics whose value is a field of the rank.
_FIELDS = {
    metrics.STEP.name: "step",
    metrics.STEPS.name: "steps",
    metrics.WORLD_SIZE.name: "world_size",
    metrics.STALLED.name: "stalled",
    metrics.QUIET.name: "quiet",
    metrics.IDLE_LIMIT.name: "idle_limit",
    metrics.BUSY_LIMIT.name: "busy_limit",
    metrics.COMPUTING.name: "computing",
    metrics.CAN_STALL.name: "can_stall",
    metrics.ENDING.name: "ending",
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
        # In a large world, the node's first rank speaks for those that do not export these.
        first = firsts.setdefault((run, world), rank)
        rank.idle_limit, rank.computing = first.idle_limit, first.computing
        rank.busy_limit = first.busy_limit
        _fill(rank, own)
        _fill_pace(rank, own)
        ranks.append(rank)
    return ranks


def complete_world(ranks: list[Rank]) -> None:
    """Fill in what only all nodes together show: sizes, members, and what each rank has queued."""
    size = max(rank.world_size for rank in ranks)
    seen = defaultdict(list)
    calls: dict[tuple[str, int], dict[str, Operation]] = defaultdict(dict)
    for rank in ranks:
        for name in rank.groups:
            seen[name].append(rank.rank)
        for wait in rank.waits:
            calls[wait.group, wait.seq][wait.signature] = wait
    members = {name: _members(name, size, numbers) for name, numbers in seen.items()}
    agreed = defaultdict(list)
    for wait, *others in (each.values() for each in calls.values()):
        if wait.is_collective and not others:
            agreed[wait.group].append(wait)
    for rank in ranks:
        rank.world_size = size
        rank.groups = {n: replace(group, members=members[n]) for n, group in rank.groups.items()}
        # Only a rank's oldest wait is exported. Its peers' waits say what its later ones are.
        rank.waits = rank.pending = rank.waits + tuple(
            wait
            for oldest in rank.pending[1:]
            for wait in agreed[oldest.group]
            if oldest.seq <= wait.seq <= rank.groups[wait.group].position
        )


def _members(group: str, world_size: int, seen: list[int]) -> str:
    if group.startswith("default_pg"):
        return f"0-{world_size - 1}"
    named = re.search(r"\[([0-9]{1,6}(?:[-,/][1-9][0-9]{0,5})*)\](#\d+)?$", group)
    return named[1] if named else format_ranks(seen, compact=True)


def _fill(rank: Rank, samples: list[Sample]) -> None:
    labels_of = {}
    by_group: dict[str, dict[str, int]] = defaultdict(dict)
    for name, labels, value, *_ in samples:
        labels_of[name] = labels
        if field := _FIELDS.get(name):
            setattr(rank, field, type(getattr(rank, field))(value))
        elif "group" in labels:
            by_group[name][labels["group"]] = int(value)
    state, site, phase, wait = (
        labels_of.get(metric.name, {})
        for metric in (metrics.STATE, metrics.SITE, metrics.PHASE, metrics.PENDING)
    )
    rank.host, rank.attempt = state.get("host", ""), int(state.get("attempt", 0))
    rank.state = next((each for each in get_args(State) if each == state.get("state")), "running")
    rank.site, rank.trace_id = site.get("site", ""), site.get("trace_id", "")
    rank.worker, rank.waits_for = site.get("worker", ""), site.get("waits_for", "")
    rank.in_store = "in_store" in site
    rank.phase, rank.bystander = phase.get("phase", ""), metrics.BYSTANDER.name in labels_of
    issued, completed = by_group[metrics.ISSUED.name], by_group[metrics.COMPLETED.name]
    finished = by_group[metrics.GROUP_POSITION.name]
    positions = issued | (by_group[metrics.ISSUED_POSITION.name] if wait else finished)
    rank.stalled = max(rank.stalled, rank.quiet)  # a thinned rank may export only the second
    if wait:  # and then only this group
        positions.setdefault(wait["group"], max(int(wait["seq"]), 0))
    rank.groups = {name: Group(name, "", position) for name, position in positions.items()}
    if wait:
        rank.waits = rank.pending = (_operation(wait, rank.quiet),)
    for name in positions.keys() - {wait["group"]} if "partial" in wait else ():
        last = finished.get(name, positions[name] - issued[name] + completed[name])
        rank.pending += (Operation(name, "", last + 1),)  # for `complete_world` to name


def _fill_pace(rank: Rank, samples: list[Sample]) -> None:
    """One scrape has the step time and the split only as means since the first step."""
    rank.time = {s.labels["kind"]: s.value for s in samples if s.name == metrics.TIME.name}
    stepping = {k: v for k, v in rank.time.items() if k not in ("startup", "hung")}
    total = sum(stepping.values())
    for name, labels, value, *_ in samples:
        if name == metrics.WAITING.name and total > 0 and rank.steps > 1:
            split = {kind: each / total for kind, each in stepping.items() if kind != "step"}
            rank.pace = Pace(total / (rank.steps - 1), value, split, labels.get("stage", ""))
        elif name == metrics.STRAGGLING.name and labels["pattern"] in get_args(Pattern):
            pattern, site = cast(Pattern, labels["pattern"]), labels.get("site", "")
            rank.straggler = Straggler(rank.rank, pattern, value, labels["kind"], site=site)


def _operation(labels: dict[str, str], age: float) -> Operation:
    # The details are only compared and shown, so they need not be taken apart.
    details = labels["signature"].partition("(")[2].removesuffix(")")
    peer = int(labels["peer"]) if "peer" in labels else None
    group, op, seq = labels["group"], labels["op"], int(labels["seq"])
    return Operation(group, op, seq, details, root=peer, age=age, on_device="device" in labels)
