"""The rules and the Python diagnosis reach the same verdict on generated parallel layouts."""

import random
from collections import Counter
from itertools import product

from exporter.diagnosis.diagnose import diagnose
from exporter.model.snapshots import Group, Operation
from exporter.ranges import format_ranks
from tests.support.timelines import END, ROUTES, Node, check_rules, expect, input_series, spell

FAULTS = (
    "idle",
    "gil_held",
    "stopped",
    "dead",
    "finished",
    "wrong_op",
    "wrong_order",
    "none",
    "lost",
)

LOST = ("default_pg", "the collective before this ends only on the peers", None)


def layout(tensor, pipeline, data):
    """The members of each group, and each rank's (group, op, peer) for two training steps."""
    grid = list(product(range(pipeline), range(data), range(tensor)))
    members, programs = {"default_pg": list(range(len(grid)))}, []
    for rank, (stage, replica, shard) in enumerate(grid):
        tp, dp = f"tp{stage}.{replica}", f"dp{stage}.{shard}"
        for group in (tp, dp):
            members.setdefault(group, []).append(rank)
        step = [("default_pg", "recv", rank - tensor * data)] * (stage > 0)
        step += [(tp, "all_reduce", None)]
        step += [("default_pg", "send", rank + tensor * data)] * (stage < pipeline - 1)
        programs.append([*step, (dp, "all_reduce", None), ("default_pg", "barrier", None)] * 2)
    return members, programs


def run_until_stuck(members, programs):
    """Takes from the programs whatever can complete. Returns each rank's position in each group."""
    positions, moved = Counter(), True
    while moved:
        moved = False
        for rank, program in enumerate(programs):
            for group, op, peer in program[:1]:
                other = "recv" if op == "send" else "send"
                needs = dict.fromkeys(members[group], program[0])
                if peer is not None:
                    needs = {rank: program[0], peer: (group, other, rank)}
                if all(programs[each][:1] == [head] for each, head in needs.items()):
                    for each in needs:
                        programs[each].pop(0)
                        if programs[each][:1] == [LOST]:
                            programs[each][0] = (group, f"{op} for ever", None)
                        else:
                            positions[each, group] += peer is None
                    moved = True
    return positions


def stuck_job(chance, fault):
    members, programs = layout(
        chance.choice((2, 3)), chance.choice((1, 2, 3)), chance.choice((2, 3))
    )
    victim = chance.randrange(len(programs))
    own = programs[victim]
    at = chance.choice(
        [n for n, (_, op, _) in enumerate(own[: len(own) // 2]) if op == "all_reduce"]
    )
    if fault == "wrong_op":
        own[at] = (own[at][0], "all_gather", None)
    elif fault == "wrong_order":
        own[at], own[at + 1] = own[at + 1], own[at]
    elif fault == "none":  # the collective never completes, although everyone is in it
        for rank in members[own[at][0]]:
            programs[rank][at] = (own[at][0], f"all_reduce {rank}", None)
    elif fault == "lost":
        own.insert(at + 1, LOST)
    else:
        del own[at:]
    positions, nodes = run_until_stuck(members, programs), []
    if not any(programs):  # some orders work as well as the right one
        return stuck_job(chance, fault)
    on_device = fault == "lost" or chance.random() < 0.5
    for rank, program in enumerate(programs):
        groups = {
            name: Group(name, format_ranks(ranks), positions[rank, name])
            for name, ranks in members.items()
            if rank in ranks
        }
        doing = fault
        for group, op, peer in program[:1]:
            seq = positions[rank, group] + 1 if peer is None else -1
            doing = Operation(group, op.split()[0], seq, root=peer, on_device=on_device)
        nodes.append(Node({rank: spell(doing)}, late=chance.random(), facts={"groups": groups}))
    return nodes


def test_both_find_the_same_cause_and_culprits(tmp_path):
    chance, series, checks, causes = random.Random(7), [], [], Counter()
    for number, fault in enumerate(FAULTS * 6):
        nodes, run = stuck_job(chance, fault), f"{number}-{fault}"
        finding = diagnose([r for node in nodes for r in node.snapshot(END, world_size=len(nodes))])
        assert finding.due
        assert fault != "lost" or (finding.cause, len(finding.culprits)) == ("absent", 1)
        causes[finding.cause] += 1
        series += input_series(run, nodes, chance.choice(ROUTES), 60)
        # For a cycle, the rules may name more ranks than the diagnosis does.
        among = "|".join(map(str, finding.culprits)) if finding.cause == "cycle" else ".*"
        named = f'hang:job:named_rank{{run="{run}", cause!="transport", rank=~"{among}"}}'
        checks += [
            expect(
                f'group by (cause) (hang:job:hung{{run="{run}"}})', END, {"cause": finding.cause}
            ),
            expect(f"group by (rank) ({named})", END, *({"rank": n} for n in finding.culprits)),
        ]
    assert set(causes) == {"absent", "mismatch", "cycle", "transport"}
    check_rules("promtool3", tmp_path, 60, series, checks)
