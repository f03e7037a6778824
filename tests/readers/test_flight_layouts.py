"""`report` finds what was planted in the dumps of generated parallel layouts."""

import tempfile
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from exporter.readers.flight import calls, hangs
from tests.readers.recorded_jobs import RecordedJob

seeded = settings(derandomize=True, deadline=None, max_examples=120)
choices = st.randoms(use_true_random=False)
jobs = st.builds(
    RecordedJob,
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)).filter(lambda s: max(s) > 1),
    backend=st.sampled_from(["nccl", "nccl2"]),
)
forms = st.fixed_dictionaries(
    {
        "ahead": st.integers(0, 12),
        "form": st.sampled_from(["pickle", "json"]),
        "ring": st.sampled_from([14, 2000]),
        "only_unfinished": st.booleans(),
    }
)


def verdict(job, form, without=()):
    with tempfile.TemporaryDirectory() as name:
        dumps = [calls.read(str(path)) for path in job.write(Path(name), **form).iterdir()]
    found = hangs.verdict(hangs.DumpSet({d.rank: d for d in dumps if d.rank not in without}))
    return found.cause, list(found.culprits)


def in_the_second_step(job, choose, collective=False):
    """A rank, and one of its calls that involves another rank."""
    rank = choose.randrange(job.size)
    program, members = job.programs[rank], job.layout.members
    step = range(len(program) // 3, 2 * len(program) // 3)
    shared = [n for n in step if len(members[program[n][0]]) > 1]
    return rank, choose.choice([n for n in shared if not collective or program[n][2] is None])


@seeded
@given(jobs, forms)
def test_a_job_that_has_ended_gets_no_verdict(job, form):
    assert verdict(job, form) == (None, [])


@seeded
@given(jobs, forms, choices, st.booleans())
def test_a_host_that_has_stopped_is_found_with_or_without_its_dump(job, form, choose, dumped):
    rank, index = in_the_second_step(job, choose)
    job.stop_host(rank, index)
    assert verdict(job, form, without=() if dumped else [rank]) == ("absent", [rank])


@seeded
@given(jobs, forms, choices)
def test_a_gpu_that_has_not_finished_is_found(job, form, choose):
    rank, index = in_the_second_step(job, choose, collective=True)
    job.lose(rank, index)
    assert verdict(job, form) == ("absent", [rank])


@seeded
@given(jobs, forms, choices)
def test_the_rank_that_issued_another_collective_is_found(job, form, choose):
    rank, index = in_the_second_step(job, choose, collective=True)
    members = job.layout.members[job.programs[rank][index][0]]
    job.replace_call(rank, index, "broadcast")
    assert verdict(job, form) == ("mismatch", members if len(members) == 2 else [rank])


@seeded
@given(jobs, forms, choices)
def test_a_gpu_that_never_starts_a_call_is_no_reason_to_blame_others(job, form, choose):
    rank, index = in_the_second_step(job, choose)
    del job.layout.programs[rank][index:]  # its host goes on
    assert verdict(job, form) == ("transport", [])


@seeded
@given(jobs, forms, choices)
def test_the_loss_of_another_dump_brings_no_third_rank_under_suspicion(job, form, choose):
    assume(job.size > 2)
    rank, index = in_the_second_step(job, choose)
    job.stop_host(rank, index)
    other = choose.choice([number for number in range(job.size) if number != rank])
    cause, culprits = verdict(job, form, without=[other])
    assert cause == "absent" and culprits and set(culprits) <= {rank, other}
