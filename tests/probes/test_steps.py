"""Whose number the step is, when optimizers, trainers and the job all have one."""

import sys

import pytest

from exporter import board
from exporter.probes.board_writer import BoardWriter
from exporter.probes.imports import AfterImport
from exporter.probes.steps import Steps


class Stepper:
    pass


class Counted(Steps):
    def __init__(self):
        super().__init__(BoardWriter(), lambda: None)

    def optimize(self, optimizer):
        self.before_optimizer()
        self.after_optimizer(optimizer)

    def engine_step(self, engine, number, optimizer):
        self.lead(engine, number - 1)
        self.optimize(optimizer)
        self.optimize(optimizer)
        self.trainer_stepped(engine, number)
        self.release(engine, number)

    @property
    def counts(self):
        return tuple(self._cells[cell] for cell in (board.STEP, board.STEPS, board.STEP_BACKS))


@pytest.fixture
def steps():
    counted = Counted()
    yield counted
    counted._writer.abandon()


def test_the_outermost_trainer_numbers_the_steps_and_optimizers_do_again_after_it(steps):
    trainer, engine, optimizer = Stepper(), Stepper(), Stepper()
    steps.lead(trainer, 20, outermost=True)
    assert steps.counts == (20, 0, 0)
    for number in (1, 2, 3):
        steps.engine_step(engine, number, optimizer)
        steps.trainer_stepped(trainer, 20 + number)
    assert steps.counts == (23, 3, 0)
    steps.release(trainer)
    del trainer
    steps.optimize(optimizer)
    assert steps.counts == (24, 4, 0)


def test_an_actor_and_a_critic_make_one_step_and_neither_goes_back(steps):
    actor, critic, optimizer = Stepper(), Stepper(), Stepper()
    for number in range(1, 6):
        steps.engine_step(critic, number + 10, optimizer)
        steps.engine_step(actor, number, optimizer)
    assert steps.counts == (5, 5, 0)


def test_a_trainer_that_rolls_back_goes_back_but_the_next_trainer_does_not(steps):
    first, second = Stepper(), Stepper()
    for trainer, numbers in ((first, (8, 9, 5)), (second, (1, 2))):
        steps.lead(trainer, 0, outermost=True)
        for number in numbers:
            steps.trainer_stepped(trainer, number)
    assert steps.counts == (2, 5, 1)


def test_the_jobs_own_number_wins_over_a_trainers(steps):
    engine, optimizer = Stepper(), Stepper()
    steps.release(engine, 50)
    for number in (1, 2):
        steps.tell(number)
        steps.engine_step(engine, 50 + number, optimizer)
    assert steps.counts == (2, 2, 0)


def test_a_module_that_is_still_loading_is_patched_at_the_next_import(tmp_path, monkeypatch):
    (tmp_path / "half_loaded.py").write_text("import sys; sys.on_half_way(); whole = True")
    (tmp_path / "next_one.py").touch()
    seen, finders = [], []

    def patch():
        seen.append(sys.modules["half_loaded"].whole)

    def watch():
        finders.append(AfterImport("half_loaded", patch, may_be_loading=True))

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "on_half_way", watch, raising=False)
    __import__("half_loaded")
    __import__("next_one")
    finders[0].cancel()
    assert seen == [True]
