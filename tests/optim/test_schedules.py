import pytest

from earful.optim.schedule import LinearSchedule, ThreeStageSchedule
from earful.progress import Progress


def test_linear_schedule():
    schedule = LinearSchedule(warmup_updates=10, total_updates=110)
    factors = [schedule.factor(Progress(updates=n)) for n in (0, 9, 10, 60, 110, 200)]
    assert factors == pytest.approx([0.1, 1, 1, 0.5, 0, 0])


def test_three_stage_schedule():
    factors = [ThreeStageSchedule(100).factor(Progress(updates=n)) for n in (0, 10, 50, 75, 100, 200)]
    assert factors == pytest.approx([0.01, 1, 1, 0.05**0.5, 0.05, 0.05])
